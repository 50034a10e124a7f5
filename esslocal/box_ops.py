"""Box geometry on NumPy arrays: areas, intersection over union (IoU) and non-maximum suppression.

A box is `(left, top, right, bottom)`, 0-based, with right and bottom exclusive, so that
`image[top:bottom, left:right]` is its content. Arrays of boxes have shape (n, 4), and a size is
(width, height). `elementwise_*` functions take any (..., 4) arrays that broadcast together.
Functions that `torchvision.ops` also has carry its names.
"""

from collections.abc import Sequence

import numpy as np

from esslocal.utils.types import Array, Size

_NMS_BLOCK_SIZE = 128
"""The rows of the IoU matrix that `nms` computes at once. More use more memory and fewer calls."""


def box_area(boxes: Array) -> Array:
    """Compute the area of each of (..., 4) boxes; 0 if its width or height is negative."""
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def elementwise_box_intersection(boxes1: Array, boxes2: Array) -> Array:
    """Compute the intersection area of corresponding boxes."""
    width = np.minimum(boxes1[..., 2], boxes2[..., 2]) - np.maximum(boxes1[..., 0], boxes2[..., 0])
    height = np.minimum(boxes1[..., 3], boxes2[..., 3]) - np.maximum(boxes1[..., 1], boxes2[..., 1])
    return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))


def elementwise_box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Compute the IoU of corresponding boxes; 0 if both are empty."""
    intersection = elementwise_box_intersection(boxes1, boxes2)
    union = box_area(boxes1) + box_area(boxes2) - intersection
    return np.asarray(intersection / np.where(union > 0, union, 1))


def box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Compute the (n, m) IoU matrix of (n, 4) and (m, 4) boxes."""
    return elementwise_box_iou(boxes1[:, None], boxes2[None, :])


def elementwise_box_ioa(boxes: Array, regions: Array) -> Array:
    """Compute intersection over area (IoA): the fraction of each box that lies in its region."""
    areas = np.maximum(box_area(boxes), np.finfo(float).tiny)
    return np.asarray(elementwise_box_intersection(boxes, regions) / areas)


def is_mostly_inside(boxes: Array, regions: Array) -> Array:
    """Return a mask of the (n, 4) boxes with an IoA of at least 0.5 in any of (m, 4) regions."""
    return np.asarray((elementwise_box_ioa(boxes[:, None], regions[None]) >= 0.5).any(axis=1))


def contains_points(box: Sequence[float], x: Array, y: Array) -> Array:
    """Return a mask of the points (x, y) that lie inside `box`."""
    left, top, right, bottom = box
    return np.asarray(((left <= x) & (x < right)) & ((top <= y) & (y < bottom)))


def sort_corners(boxes: Array) -> Array:
    """Swap coordinates where needed, so that left ≤ right and top ≤ bottom."""
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def clip_boxes_to_image(boxes: Array, size: Size) -> Array:
    """Clip (..., 4) boxes to an image whose `size` is the tuple (width, height)."""
    return np.asarray(np.clip(boxes, 0, size * 2))


def scale_boxes(boxes: Array, old_size: Sequence[float], new_size: Sequence[float]) -> Array:
    """Map (..., 4) boxes from an image or grid of `old_size` to the same one at `new_size`."""
    return np.asarray(boxes * np.tile(np.divide(new_size, old_size), 2))


def fit_size(size: Size, max_side: int | None) -> Size:
    """Shrink `size` so that no side exceeds `max_side`, if given, keeping its aspect ratio."""
    scale = min(1, max_side / max(size)) if max_side else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def round_boxes(boxes: Array, size: Size) -> Array:
    """Round boxes to integers, keeping each non-empty and starting inside an image of `size`."""
    rounded = np.rint(boxes).astype(np.int64)
    top_left = np.minimum(rounded[:, :2], np.subtract(size, 1))
    return np.hstack([top_left, np.maximum(rounded[:, 2:], top_left + 1)])


def nms(boxes: Array, iou_threshold: float) -> Array:
    """Apply greedy non-maximum suppression to (n, 4) boxes that are sorted by descending score.

    A box is suppressed if its IoU with an earlier kept box exceeds `iou_threshold`. Returns the
    ascending indices of the kept boxes.
    """
    keep = np.ones(len(boxes), bool)
    for start in range(0, len(boxes), _NMS_BLOCK_SIZE):
        indices = start + np.flatnonzero(keep[start : start + _NMS_BLOCK_SIZE])
        overlap_masks = box_iou(boxes[indices], boxes[start:]) > iou_threshold
        for index, is_overlapping in zip(indices, overlap_masks, strict=True):
            if keep[index]:
                keep[index + 1 :] &= ~is_overlapping[index + 1 - start :]
    return np.flatnonzero(keep)


def batched_nms_with_voting(
    boxes: Array, scores: Array, iou_threshold: float, min_score: float, voting_iou: float
) -> tuple[Array, Array, Array]:
    """Apply per-class NMS, then refine the kept boxes by box voting.

    Parameters
    ----------
    boxes
        (n, 4) boxes, shared by all classes. Empty boxes score 0.
    scores
        (n, classes) non-negative scores.
    iou_threshold
        As for `nms`.
    min_score
        Boxes that score less for a class are dropped from that class before NMS.
    voting_iou
        Each kept box becomes the mean of the boxes that have at least this IoU with it, weighted
        by their squared scores.

    Returns
    -------
    The (k,) class indices, (k,) scores and (k, 4) boxes, by class and then by descending score.
    """
    class_results = [(np.empty(0, int), np.empty(0), np.empty((0, 4)))]
    for class_index, class_scores in enumerate(scores.T * (box_area(boxes) > 0)):
        order = np.argsort(-class_scores, kind="stable")[: (class_scores >= min_score).sum()]
        if len(order):
            kept = order[nms(boxes[order], iou_threshold)]
            weights = (box_iou(boxes[kept], boxes[order]) >= voting_iou) * class_scores[order] ** 2
            voted_boxes = weights @ boxes[order] / weights.sum(axis=1, keepdims=True)
            class_results.append((np.full(len(kept), class_index), class_scores[kept], voted_boxes))
    labels, kept_scores, voted_boxes = map(np.concatenate, zip(*class_results, strict=True))
    return labels, kept_scores, voted_boxes


def compute_nesting(labels: Array, scores: Array, boxes: Array) -> Array:
    """Measure, from 0 to 1, how far each box is nested in a higher-scoring box of its class.

    `labels` and `scores` are (n,), and the (n, 4) boxes must not be empty. The result rises
    linearly with the largest IoA, from 0 at an IoA of 0.5 to 1 at 0.9.
    """
    max_ioas = np.zeros(len(boxes))
    for label in np.unique(labels):
        in_class = labels == label
        class_boxes = boxes[in_class]
        is_higher = scores[in_class] > scores[in_class, None]
        intersections = elementwise_box_intersection(class_boxes[:, None], class_boxes)
        max_ioas[in_class] = (intersections * is_higher).max(axis=1) / box_area(class_boxes)
    return ((max_ioas - 0.5) / 0.4).clip(0, 1)
