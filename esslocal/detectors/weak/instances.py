"""Splitting per-patch class probabilities into object instances, and searching for their boxes.

Boxes are in patches. Arrays have one row per patch, in row-major order, unless they are maps.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from esslocal.box_ops import box_area, box_iou, clip_boxes_to_image, elementwise_box_iou, nms
from esslocal.search import best_box
from esslocal.utils.types import Array

_MIN_CLASS_PROBABILITY = 0.02
"""A class has no instance in an image where no patch reaches this probability."""
_MIN_VOTER_FRACTION = 0.1
"""A patch votes if its probability is at least this fraction of the class's maximum."""
_AGREEMENT_IOU = 0.6
"""Two predicted boxes support each other if their IoU exceeds this."""
_SUPPORT_AREA_OFFSET = 2
"""Patches added to a box's area in computing its support, which discounts isolated patches."""
_MIN_INSTANCE_FRACTION = 0.15
"""An instance must score at least this fraction of the class's best instance in the image."""
_ASSIGNMENT_SCORE_EXPONENT = 0.3
"""Higher values assign more of the ambiguous patches to the higher-scoring instance."""
_UPSAMPLING_FACTOR = 3
"""Search cells per patch side."""
_MASK_THRESHOLD = 0.62
"""The fraction of an instance's maximum probability above which a cell is in its mask."""
_AREA_PENALTY = 0.1
"""The cost of each cell of a box, where a mask cell gains 1. Lower values keep thinner parts."""
_COMPONENT_THRESHOLD = 0.5
"""The fraction of a map's maximum above which a patch is in a connected component."""


class PatchPredictions(NamedTuple):
    """The head's output for one image, as maps."""

    probabilities: Array
    """(rows, columns, classes + 1) probabilities, with the background last."""
    boxes: Array
    """(rows, columns, 4): the box of the object that each patch belongs to."""
    box_quality: Array
    """(rows, columns): the predicted IoU of that box with the object."""


class Instance(NamedTuple):
    """One object."""

    label: int
    score: float
    box: Array
    mask: Array
    """(rows, columns): the class probability of the object's patches, and 0 elsewhere."""


def compute_quality_map(mask: Array) -> Array:
    """Upsample a (rows, columns) soft mask to the map whose sum over a box is the box's quality."""
    factor = _UPSAMPLING_FACTOR
    cells = cv2.resize(np.ascontiguousarray(mask, np.float32), None, fx=factor, fy=factor)
    return np.asarray((cells >= _MASK_THRESHOLD * cells.max()) - np.float32(_AREA_PENALTY))


def search_mask_box(mask: Array) -> Array:
    """Return the (4,) box that maximizes the sum of `compute_quality_map(mask)`, exactly."""
    return np.asarray(np.divide(best_box(compute_quality_map(mask)).box, _UPSAMPLING_FACTOR))


def split_components(label: int, probabilities: Array) -> Iterator[Instance]:
    """Yield each connected component of a class's (rows, columns) map as an instance.

    The score is the component's mean probability, discounted by its size relative to the largest.
    """
    is_foreground = probabilities >= _COMPONENT_THRESHOLD * probabilities.max()
    count, components = cv2.connectedComponents(is_foreground.astype(np.uint8), connectivity=4)
    areas = np.bincount(components.ravel())
    for index in range(1, count):
        mask = probabilities * (components == index)
        score = mask.sum() / np.sqrt(areas[index] * areas[1:].max())
        yield Instance(label, float(score), search_mask_box(mask), mask)


def find_instances(predictions: PatchPredictions, nms_iou_threshold: float) -> Iterator[Instance]:
    """Yield the instances of every class, by clustering the boxes that the patches predict."""
    rows, columns = predictions.box_quality.shape
    boxes = clip_boxes_to_image(predictions.boxes, (columns, rows))
    peaks = predictions.probabilities[..., :-1].max((0, 1))
    for label in np.flatnonzero(peaks >= _MIN_CLASS_PROBABILITY).tolist():
        probabilities = predictions.probabilities[..., label]
        is_voter = probabilities >= _MIN_VOTER_FRACTION * peaks[label]
        scores, cluster_boxes, assignments = _cluster_votes(
            boxes[is_voter],
            probabilities[is_voter],
            predictions.box_quality[is_voter],
            nms_iou_threshold,
        )
        cluster_map = np.full((rows, columns), -1)
        cluster_map[is_voter] = assignments
        for index in np.unique(assignments):
            mask = probabilities * (cluster_map == index)
            box = search_mask_box(mask)
            agreement = elementwise_box_iou(box, cluster_boxes[index])
            yield Instance(label, float(scores[index] * np.sqrt(agreement)), box, mask)


def _cluster_votes(
    boxes: Array, probabilities: Array, box_quality: Array, nms_iou_threshold: float
) -> tuple[Array, Array, Array]:
    """Cluster the (n, 4) boxes that the patches of one class predict, by NMS with box voting.

    A box's support is the fraction of its area that the patches which agree with it would fill.
    Returns the clusters' (k,) scores and (k, 4) boxes, and each patch's cluster index.
    """
    ious = box_iou(boxes, boxes)
    agreements = ious * (ious > _AGREEMENT_IOU)
    support = agreements @ probabilities / (box_area(boxes) + _SUPPORT_AREA_OFFSET)
    scores = probabilities * box_quality * np.sqrt(support.clip(0, 1)) + np.finfo(np.float32).tiny
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] >= _MIN_INSTANCE_FRACTION * scores.max()]
    kept = order[nms(boxes[order], nms_iou_threshold)]
    weights = (agreements[kept] > 0) * scores
    weights[np.arange(len(kept)), kept] = scores[kept]  # An empty box has IoU 0 with itself.
    cluster_boxes = weights / weights.sum(1, keepdims=True) @ boxes
    affinities = box_iou(cluster_boxes, boxes) * scores[kept, None] ** _ASSIGNMENT_SCORE_EXPONENT
    return scores[kept], cluster_boxes, affinities.argmax(0)
