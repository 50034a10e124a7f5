"""The confusion matrix of ground-truth classes against predicted classes."""

from collections.abc import Sequence

import numpy as np

from esslocal.box_ops import elementwise_box_iou
from esslocal.scoring.matching import Matching
from esslocal.scoring.ranking import MATCH_IOU_THRESHOLD, Ranking
from esslocal.utils.types import Array


def compute_confusion_matrix(
    rankings: Sequence[Ranking], matchings: Sequence[Matching], score_threshold: float
) -> Array:
    """Count the detections that reach `score_threshold`, by ground-truth and predicted class.

    `rankings` and `matchings` have one item per class. Missed objects are paired one to one with
    false positives of other classes, by descending IoU down to 0.5.

    Returns a (classes + 1, classes + 1) array with a row per ground-truth class. The diagonal
    counts true positives, the last column unpaired objects, and the last row unpaired false
    positives.
    """
    class_count = len(rankings)
    matrix = np.zeros((class_count + 1, class_count + 1), int)

    box_parts, image_parts = [np.empty((0, 4))], [np.empty(0, int)]
    for class_index, (ranking, matching) in enumerate(zip(rankings, matchings, strict=True)):
        is_false_positive = matching.false & (matching.scores >= score_threshold)
        box_parts.append(ranking.boxes[is_false_positive])
        image_parts.append(ranking.image_indices[is_false_positive])
        matrix[-1, class_index] = is_false_positive.sum()
    fp_boxes, fp_image_indices = np.vstack(box_parts), np.concatenate(image_parts)
    fp_classes = np.repeat(np.arange(class_count), matrix[-1, :-1])

    candidates: list[tuple[float, int, int, int]] = []
    for gt_class, (ranking, matching) in enumerate(zip(rankings, matchings, strict=True)):
        matched = matching.matched_gt_indices[matching.true & (matching.scores >= score_threshold)]
        is_missed = ~ranking.ground_truth.difficult
        is_missed[matched] = False
        matrix[gt_class, gt_class], matrix[gt_class, -1] = len(matched), is_missed.sum()
        missed = ranking.ground_truth.select(is_missed)
        nearby = np.flatnonzero(np.isin(fp_image_indices, missed.image_indices))
        for indices, gt_indices in missed.iter_pairs(fp_boxes[nearby], fp_image_indices[nearby]):
            fp_indices = nearby[indices]
            ious = elementwise_box_iou(fp_boxes[fp_indices], missed.boxes[gt_indices])
            is_confusion = (ious >= MATCH_IOU_THRESHOLD) & (fp_classes[fp_indices] != gt_class)
            candidates += [
                (-ious[pair], fp_indices[pair], gt_class, gt_indices[pair])
                for pair in np.flatnonzero(is_confusion)
            ]

    paired_detections: set[int] = set()
    paired_objects: set[tuple[int, int]] = set()
    for _, fp_index, gt_class, gt_index in sorted(candidates):
        if fp_index not in paired_detections and (gt_class, gt_index) not in paired_objects:
            paired_detections.add(fp_index)
            paired_objects.add((gt_class, gt_index))
            matrix[gt_class, fp_classes[fp_index]] += 1
            matrix[gt_class, -1] -= 1
            matrix[-1, fp_classes[fp_index]] -= 1
    return matrix
