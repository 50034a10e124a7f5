"""Error analysis in the style of TIDE: each false positive's type, and each type's cost in AP."""

from dataclasses import dataclass

import numpy as np

from esslocal.box_ops import box_area, elementwise_box_intersection
from esslocal.scoring.curves import compute_average_precision
from esslocal.scoring.matching import Matching, match_detections
from esslocal.scoring.ranking import MATCH_IOU_THRESHOLD, Ranking, mark_first_occurrences
from esslocal.utils.types import Array

LOCALIZATION_ERROR = "loose box"
MERGE_ERROR = "merged objects"
DUPLICATE_ERROR = "duplicate"
CLASSIFICATION_ERROR = "wrong class"
BACKGROUND_ERROR = "background"
MISS_ERROR = "missed"
FALSE_POSITIVE_TYPES = (
    LOCALIZATION_ERROR,
    MERGE_ERROR,
    DUPLICATE_ERROR,
    CLASSIFICATION_ERROR,
    BACKGROUND_ERROR,
)
ERROR_TYPES = (*FALSE_POSITIVE_TYPES, MISS_ERROR)

_BACKGROUND_IOU_THRESHOLD = 0.1
"""A false positive with a lower IoU with every object of its class is not a localization error."""
_MIN_MERGED_FILL_FRACTION = 0.1
"""The fraction of a box that the objects inside it must fill for it to be a merge error."""


@dataclass(frozen=True)
class Diagnosis:
    """One class's errors at an IoU threshold of 0.5."""

    matching: Matching
    kinds: Array
    """Each detection's error type, by descending score; `""` unless it is a false positive."""
    counts: dict[str, int]
    """The number of errors of each of `ERROR_TYPES`."""
    costs: dict[str, float]
    """The AP gained by correcting each type alone; NaN if the class has no objects."""


def diagnose(ranking: Ranking, protocol: str) -> Diagnosis:
    """Classify one class's errors, and measure each type's cost by an oracle correction.

    For a type of false positive, the oracle removes those detections, except that the top
    localization or merge error on each unmatched object becomes a true positive. For `missed`, it
    removes from the ground truth the unmatched objects that have no such error.
    """
    matching, ground_truth = match_detections(ranking, protocol)[0], ranking.ground_truth
    gt_indices, ious = ground_truth.find_best_matches(ranking.boxes, ranking.image_indices)
    _, any_class_ious = ranking.all_ground_truth.find_best_matches(
        ranking.boxes, ranking.image_indices
    )
    condition_by_type = {  # The first that holds applies.
        "": ~matching.false,
        DUPLICATE_ERROR: ious >= MATCH_IOU_THRESHOLD,
        MERGE_ERROR: _count_enclosed_objects(ranking) > 1,
        CLASSIFICATION_ERROR: any_class_ious >= MATCH_IOU_THRESHOLD,
        LOCALIZATION_ERROR: ious >= _BACKGROUND_IOU_THRESHOLD,
    }
    error_types = np.select([*condition_by_type.values()], [*condition_by_type], BACKGROUND_ERROR)
    unmatched = np.setdiff1d(np.flatnonzero(~ground_truth.difficult), matching.matched_gt_indices)
    is_correctable = np.isin(error_types, (LOCALIZATION_ERROR, MERGE_ERROR))
    is_correctable &= np.isin(gt_indices, unmatched)

    baseline_ap = compute_average_precision(
        matching.true, matching.false, matching.objects, protocol
    )

    def compute_ap_gain(true_positive: Array, false_positive: Array, gt_count: int) -> float:
        ap = compute_average_precision(true_positive, false_positive, gt_count, protocol)
        return ap - baseline_ap

    counts, costs = {}, {}
    for error_type in FALSE_POSITIVE_TYPES:
        has_type = error_types == error_type
        is_top_on_object = mark_first_occurrences(np.where(has_type, gt_indices, -1))
        is_corrected = has_type & is_correctable & is_top_on_object
        counts[error_type] = int(has_type.sum())
        costs[error_type] = compute_ap_gain(
            matching.true | is_corrected, matching.false & ~has_type, matching.objects
        )
    counts[MISS_ERROR] = len(np.setdiff1d(unmatched, gt_indices[is_correctable]))
    costs[MISS_ERROR] = compute_ap_gain(
        matching.true, matching.false, max(matching.objects - counts[MISS_ERROR], 1)
    )
    return Diagnosis(matching, error_types, counts, costs)


def _count_enclosed_objects(ranking: Ranking) -> Array:
    """Count the objects of the class that have over half their area inside each detection.

    The count is 0 if they fill less than `_MIN_MERGED_FILL_FRACTION` of the detection.
    """
    ground_truth = ranking.ground_truth
    counts, filled_areas = np.zeros((2, len(ranking.scores)))
    for ranks, gt_indices in ground_truth.iter_pairs(ranking.boxes, ranking.image_indices):
        gt_boxes = ground_truth.boxes[gt_indices]
        intersections = elementwise_box_intersection(ranking.boxes[ranks], gt_boxes)
        is_enclosed = (intersections > box_area(gt_boxes) / 2) & ~ground_truth.crowd[gt_indices]
        np.add.at(counts, ranks[is_enclosed], 1.0)
        np.add.at(filled_areas, ranks[is_enclosed], intersections[is_enclosed])
    return np.where(filled_areas >= _MIN_MERGED_FILL_FRACTION * box_area(ranking.boxes), counts, 0)
