"""The VOC classification task: whether an image contains a class, by ROC AUC, AP and accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.formats.annotations.class_names import casefold_label, to_image_level
from esslocal.scoring.curves import compute_average_precision
from esslocal.scoring.evaluate import average_defined
from esslocal.scoring.ranking import Ranking, build_rankings
from esslocal.utils.types import Array


class ClassificationMetrics(NamedTuple):
    """One class's metrics over images. Each is None if it is undefined."""

    positive_count: int | None
    ap: float | None
    auc: float | None


@dataclass(frozen=True)
class ClassificationEvaluation:
    """The classification metrics of each class."""

    classes: dict[str, ClassificationMetrics]
    accuracy: float | None
    """The top-1 accuracy, if there are several classes and every image has exactly one."""

    @property
    def mean(self) -> ClassificationMetrics:
        """The means of AP and of ROC AUC over the classes for which they are defined."""
        rows = self.classes.values()
        return ClassificationMetrics(
            None, average_defined(row.ap for row in rows), average_defined(row.auc for row in rows)
        )

    def as_json(self) -> dict[str, Any]:
        """Return the document that `evaluate --task classification --json` prints."""
        return {
            "task": "classification",
            "classes": {label: metrics._asdict() for label, metrics in self.classes.items()},
            "mean": {"ap": self.mean.ap, "auc": self.mean.auc},
            "accuracy": self.accuracy,
        }


def compute_image_scores(
    detections: Detections, annotations: Sequence[Annotation], classes: Sequence[str]
) -> dict[str, Array]:
    """Score each image for each class by its best detection.

    Returns an array of `len(annotations)` scores per class. An image with no detection of the
    class has `-inf`.
    """
    return {
        label: _compute_max_scores(ranking, len(annotations))
        for label, ranking in build_rankings(detections, annotations, classes).items()
    }


def score_classification(
    detections: Detections, annotations: Sequence[Annotation], classes: Sequence[str]
) -> ClassificationEvaluation:
    """Compute each class's AP and ROC AUC over the images, and the top-1 accuracy.

    An image is positive if it has the class as an image-level label or as an object that is not
    difficult, and negative if it does not have it at all. An image with only difficult objects of
    the class is ignored, as in the VOC2006 kit's `VOCroc.m`. In every metric a tie is an error.
    """
    index_by_class = {casefold_label(label): index for index, label in enumerate(classes)}
    is_positive, is_ignored = np.zeros((2, len(classes), len(annotations)), bool)
    for image_index, image in enumerate(map(to_image_level, annotations)):
        for mask, labels in (
            (is_positive, image.image_labels or ()),
            (is_ignored, image.difficult_image_labels),
        ):
            keys = index_by_class.keys() & map(casefold_label, labels)
            mask[[index_by_class[key] for key in keys], image_index] = True
    scores_by_class = compute_image_scores(detections, annotations, classes)
    scores = np.reshape([scores_by_class[label] for label in classes], is_positive.shape)

    metrics_by_class = {}
    for index, label in enumerate(classes):
        positive_scores = scores[index, is_positive[index]]
        negative_scores = scores[index, ~(is_positive[index] | is_ignored[index])]
        metrics_by_class[label] = ClassificationMetrics(
            len(positive_scores),
            _compute_ranking_ap(positive_scores, negative_scores),
            compute_roc_auc(positive_scores, negative_scores),
        )
    accuracy = None
    if annotations and len(classes) > 1 and (is_positive.sum(axis=0) == 1).all():
        true_scores, other_scores = (
            np.where(mask, scores, -np.inf).max(axis=0) for mask in (is_positive, ~is_positive)
        )
        accuracy = float(np.mean(true_scores > other_scores))
    return ClassificationEvaluation(metrics_by_class, accuracy)


def evaluate_classification(
    detections: Detections, annotations: Sequence[Annotation], classes: Sequence[str]
) -> dict[str, float | None]:
    """Return the ROC AUC of each class, as `score_classification` computes it."""
    evaluation = score_classification(detections, annotations, classes)
    return {label: metrics.auc for label, metrics in evaluation.classes.items()}


def _compute_ranking_ap(positive_scores: Array, negative_scores: Array) -> float | None:
    """Compute the `voc2010` AP of images ranked by score, with negatives first among ties."""
    if not len(positive_scores):
        return None
    order = np.argsort(-np.concatenate([negative_scores, positive_scores]), kind="stable")
    is_positive = order >= len(negative_scores)
    return compute_average_precision(is_positive, ~is_positive, len(positive_scores), "voc2010")


def compute_roc_auc(positive_scores: Array, negative_scores: Array) -> float | None:
    """Compute the area under the lower envelope of the ROC curve; None if either input is empty.

    That is the fraction of (positive, negative) pairs in which the positive scores strictly
    higher. A tie counts as an error, where scikit-learn's `roc_auc_score` counts it as half.
    """
    if not (pair_count := len(positive_scores) * len(negative_scores)):
        return None
    return int(np.searchsorted(np.sort(negative_scores), positive_scores).sum()) / pair_count


def _compute_max_scores(ranking: Ranking, image_count: int) -> Array:
    scores = np.full(image_count, -np.inf)
    np.maximum.at(scores, ranking.image_indices, ranking.scores)
    return scores
