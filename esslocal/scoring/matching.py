"""Matching detections to ground-truth objects, by the VOC rule or the COCO rule."""

from dataclasses import dataclass

import numpy as np

from esslocal.box_ops import box_area
from esslocal.scoring.ranking import MATCH_IOU_THRESHOLD, Ranking, mark_first_occurrences
from esslocal.utils.types import Array

COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_MAX_DETECTIONS = 100
"""The limit on detections per image and class. It is lifted if `exceeds_coco_limit`."""


@dataclass(frozen=True)
class Matching:
    """One class's matches at one IoU threshold. The arrays are (n,), by descending score."""

    rows: Array
    """Each detection's index in the original `Detections`."""
    scores: Array
    true: Array
    """A mask of the true positives."""
    false: Array
    """A mask of the false positives."""
    matched_gt_indices: Array
    """A true positive's index in `Ranking.ground_truth`, and -1 for other detections."""
    objects: int
    """The number of ground-truth objects that count towards recall."""
    discarded_match_count: int = 0
    """The number of objects that are missed only because of `COCO_MAX_DETECTIONS`."""

    @property
    def ignored(self) -> Array:
        """A mask of the detections that are neither true nor false positives."""
        return np.asarray(~(self.true | self.false))


def match_detections(ranking: Ranking, protocol: str) -> list[Matching]:
    """Return one matching per IoU threshold of `protocol`. The first is at an IoU of 0.5."""
    if protocol == "coco":
        return match_coco(ranking)
    return [_match_voc(ranking, ignore_difficult_duplicates=protocol != "voc2006")]


def exceeds_coco_limit(ranking: Ranking) -> bool:
    """Return whether some image has more than `COCO_MAX_DETECTIONS` objects of the class."""
    image_indices = ranking.ground_truth.image_indices[~ranking.ground_truth.difficult]
    return bool(np.bincount(image_indices).max(initial=0) > COCO_MAX_DETECTIONS)


def _match_voc(ranking: Ranking, ignore_difficult_duplicates: bool) -> Matching:
    """Compare each detection only with its highest-IoU object, even if that is already matched."""
    ground_truth = ranking.ground_truth
    gt_indices, ious = ground_truth.find_best_matches(ranking.boxes, ranking.image_indices)
    is_match = ious >= MATCH_IOU_THRESHOLD
    is_first_match = is_match & mark_first_occurrences(np.where(is_match, gt_indices, -1))
    is_difficult = np.append(ground_truth.difficult, False)[gt_indices]  # Index -1 gives False.
    crowds = ground_truth.select(ground_truth.crowd)
    is_ignored = crowds.compute_max_ioa(ranking.boxes, ranking.image_indices) >= MATCH_IOU_THRESHOLD
    is_ignored |= is_difficult & (is_match if ignore_difficult_duplicates else is_first_match)
    true_positive = is_first_match & ~is_difficult
    return Matching(
        ranking.detection_indices,
        ranking.scores,
        true=true_positive,
        false=~true_positive & ~is_ignored,
        matched_gt_indices=np.where(true_positive, gt_indices, -1),
        objects=int((~ground_truth.difficult).sum()),
    )


def match_coco(ranking: Ranking, area_range: tuple[float, float] = (0, np.inf)) -> list[Matching]:
    """Match each detection to its highest-IoU unmatched object, at each of `COCO_IOU_THRESHOLDS`.

    Difficult objects act as crowds. An object whose area in pixels is outside `area_range` is
    matched only if no other is available. Such objects are ignored, as are the detections that
    match them, and unmatched detections outside `area_range`.
    """

    def is_out_of_range(areas: Array) -> Array:
        return np.asarray((areas < area_range[0]) | (areas > area_range[1]))

    ground_truth = ranking.ground_truth
    is_over_limit = _rank_within_image(ranking.image_indices) >= COCO_MAX_DETECTIONS
    is_over_limit &= not exceeds_coco_limit(ranking)
    crowds = ground_truth.select(ground_truth.difficult)
    crowd_ioas = crowds.compute_max_ioa(ranking.boxes, ranking.image_indices)
    is_gt_ignored = is_out_of_range(ground_truth.areas)
    is_ignored_if_unmatched = is_over_limit | is_out_of_range(box_area(ranking.boxes))

    ranks, gt_indices, ious = ranking.candidate_pairs
    eligible = np.flatnonzero(~is_gt_ignored[gt_indices] | (ious >= crowd_ioas[ranks]))
    # The last key is the primary one. Of objects with equal IoU, pycocotools takes the last.
    sort_keys = -gt_indices, -ious, is_gt_ignored[gt_indices], ranks
    pair_order = eligible[np.lexsort([key[eligible] for key in sort_keys])]

    def match_at_iou(iou_threshold: float) -> Matching:
        assignment, matched_objects = [-1] * len(ranking.scores), set()
        pairs = pair_order[ious[pair_order] >= iou_threshold]
        for rank, gt_index in zip(ranks[pairs].tolist(), gt_indices[pairs].tolist(), strict=True):
            if assignment[rank] < 0 and gt_index not in matched_objects:
                assignment[rank] = gt_index
                matched_objects.add(gt_index)
        assigned = np.array(assignment, np.intp)
        is_match = (assigned >= 0) & ~np.append(is_gt_ignored, False)[assigned]
        true_positive = is_match & ~is_over_limit
        return Matching(
            ranking.detection_indices,
            ranking.scores,
            true=true_positive,
            false=(assigned < 0) & ~(is_ignored_if_unmatched | (crowd_ioas >= iou_threshold)),
            matched_gt_indices=np.where(true_positive, assigned, -1),
            objects=int((~ground_truth.difficult & ~is_gt_ignored).sum()),
            discarded_match_count=int((is_match & is_over_limit).sum()),
        )

    return [match_at_iou(iou_threshold) for iou_threshold in COCO_IOU_THRESHOLDS.tolist()]


def _rank_within_image(image_indices: Array) -> Array:
    """Count, for each detection, the earlier detections in the same image."""
    order = np.argsort(image_indices, kind="stable")
    sorted_indices = image_indices[order]
    ranks = np.empty(len(order), np.intp)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
    return ranks
