"""Finding likely errors in the annotations, where a model confidently disagrees with them."""

from typing import NamedTuple

import numpy as np

from esslocal.box_ops import box_area, elementwise_box_iou
from esslocal.scoring.ordinary import Ordinary
from esslocal.scoring.ranking import MATCH_IOU_THRESHOLD, GroundTruth
from esslocal.utils.types import Array

_SAME_OBJECT_IOU = 0.3
"""The IoU at which a detection and an annotation are taken to show the same object. A higher value
would report localization errors as label issues.
"""
_MIN_RELIABLE_RECALL = 0.5
"""Below this recall, a class's missed objects are attributed to the model, not the annotations."""


class LabelIssue(NamedTuple):
    """A box whose annotation is probably missing or wrong."""

    image_index: int
    """The index of the image in the list of annotations."""
    label: str
    box: Array
    score: float | None = None
    """The score of the detection that contradicts the annotations, if there is one."""
    predicted_label: str = ""
    """The class that the model predicts for the box, if it differs from `label`."""


class _FalsePositives(NamedTuple):
    scores: Array
    boxes: Array
    image_indices: Array
    class_indices: Array


def find_missing_annotations(metrics: Ordinary) -> list[LabelIssue]:
    """Find the confident detections that overlap no annotation, by descending score."""
    issues = []
    for label, ranking in metrics.rankings.items():
        ranks = _find_confident_false_positives(metrics, label)
        boxes, image_indices = ranking.boxes[ranks], ranking.image_indices[ranks]
        _, ious = ranking.all_ground_truth.find_best_matches(boxes, image_indices)
        ioas = ranking.ground_truth.compute_max_ioa(boxes, image_indices)
        issues += [
            LabelIssue(
                ranking.image_indices[rank], label, ranking.boxes[rank], ranking.scores[rank]
            )
            for rank in ranks[(ious < _SAME_OBJECT_IOU) & (ioas < MATCH_IOU_THRESHOLD)].tolist()
        ]
    return sorted(issues, key=lambda issue: -(issue.score or 0))


def find_wrong_annotations(metrics: Ordinary) -> list[LabelIssue]:
    """Find the annotations that the model contradicts.

    Those with a confident detection of another class come first, by descending score. Those with
    no detection near the threshold follow by descending area, because small objects are often
    missed even when their annotations are correct.
    """
    threshold = metrics.threshold
    negligible_score = threshold / 4 if threshold > 0 else threshold - 1
    all_labels = np.array([*metrics.rankings, ""], object)
    confident = _gather_confident_false_positives(metrics)
    issues = []
    for label, ranking in metrics.rankings.items():
        ground_truth = ranking.ground_truth.select(~ranking.ground_truth.difficult)
        top_ranks = _find_top_ranks(
            ground_truth, ranking.boxes, ranking.image_indices, _SAME_OBJECT_IOU
        )
        max_scores = np.append(ranking.scores, -np.inf)[top_ranks]
        is_missed = max_scores < threshold
        missed, max_scores = ground_truth.select(is_missed), max_scores[is_missed]

        top_ranks = _find_top_ranks(
            missed, confident.boxes, confident.image_indices, MATCH_IOU_THRESHOLD
        )
        predicted_scores = np.append(confident.scores, -np.inf)[top_ranks]
        predicted_labels = all_labels[np.append(confident.class_indices, -1)[top_ranks]]

        is_reliable = (metrics.classes[label].recall or 0) >= _MIN_RELIABLE_RECALL
        is_issue = (predicted_labels != "") | (is_reliable & (max_scores < negligible_score))
        issues += [
            LabelIssue(
                missed.image_indices[index],
                label,
                missed.boxes[index],
                predicted_scores[index] if predicted_labels[index] else None,
                predicted_labels[index],
            )
            for index in np.flatnonzero(is_issue).tolist()
        ]
    return sorted(
        issues,
        key=lambda issue: (not issue.predicted_label, -(issue.score or float(box_area(issue.box)))),
    )


def _find_confident_false_positives(metrics: Ordinary, label: str) -> Array:
    """Return the ranks of the false positives that reach the median score of the true positives.

    Only true positives that reach the score threshold enter the median.
    """
    matching = metrics.matchings[label]
    tp_scores = matching.scores[matching.true & (matching.scores >= metrics.threshold)]
    median_score = np.median(tp_scores) if len(tp_scores) else np.inf
    return np.flatnonzero(matching.false & (matching.scores >= median_score))


def _gather_confident_false_positives(metrics: Ordinary) -> _FalsePositives:
    """Merge the confident false positives of all classes, by descending score."""
    parts = [(np.empty(0), np.empty((0, 4)), np.empty(0, int), np.empty(0, int))]
    for class_index, (label, ranking) in enumerate(metrics.rankings.items()):
        ranks = _find_confident_false_positives(metrics, label)
        columns = ranking.scores[ranks], ranking.boxes[ranks], ranking.image_indices[ranks]
        parts.append((*columns, np.full(len(ranks), class_index)))
    merged = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(-merged[0], kind="stable")
    return _FalsePositives(*(column[order] for column in merged))


def _find_top_ranks(
    ground_truth: GroundTruth, boxes: Array, image_indices: Array, min_iou: float
) -> Array:
    """Return, per object, the index of the first box that reaches `min_iou`, or `len(boxes)`."""
    top_ranks = np.full(len(ground_truth.boxes), len(boxes))
    for ranks, gt_indices in ground_truth.iter_pairs(boxes, image_indices):
        is_match = elementwise_box_iou(boxes[ranks], ground_truth.boxes[gt_indices]) >= min_iou
        np.minimum.at(top_ranks, gt_indices[is_match], ranks[is_match])
    return top_ranks
