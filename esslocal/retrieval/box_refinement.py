"""Class-agnostic box refinement: by the score map for large boxes, by colour for small ones."""

import cv2
import numpy as np

from esslocal.box_ops import elementwise_box_iou
from esslocal.retrieval.contrast_search import SizeWeights, find_boxes_above
from esslocal.retrieval.lda import INSET_FRACTIONS, compute_cell_coverage
from esslocal.utils.types import Array

SMALL_BOX_AREA = 16
"""The area in patches below which a score map is too coarse to locate a box's edges."""
_REFINEMENT_WEIGHT = 0.6
"""The weight of the refined box against the original. Their errors partly cancel."""
_UPSAMPLING_FACTOR = 3
"""Cells per patch side when the connected components of a score map are computed."""
_MIN_COMPONENT_IOU = 0.3
"""A component with a lower IoU with its box is a group of objects, or noise."""
_BOX_CELLS = 12
"""Cells per side of a small box, in a context window that is three times as wide."""
_COLOUR_NOISE_VARIANCE = 20
"""Added to each colour variance. Lower values detect fainter objects, and JPEG artefacts."""

_WINDOW_SHAPE = 3 * _BOX_CELLS, 3 * _BOX_CELLS
_CENTRAL_BOX = np.array([1, 1, 2, 2]) * _BOX_CELLS
_UNIT_INSET = np.array([1, 1, -1, -1]) * _BOX_CELLS
_FOREGROUND_WEIGHTS = np.sum(
    [
        compute_cell_coverage(_CENTRAL_BOX + fraction * _UNIT_INSET, _WINDOW_SHAPE)
        for fraction in INSET_FRACTIONS
    ],
    0,
)
_BACKGROUND_WEIGHTS = 1 - compute_cell_coverage(_CENTRAL_BOX - 0.15 * _UNIT_INSET, _WINDOW_SHAPE)
_CENTRE_PRIOR = np.exp(-0.3 * (((np.indices(_WINDOW_SHAPE) + 0.5) / _BOX_CELLS - 1.5) ** 2).sum(0))
_LOG_SCALES = np.log((np.indices(_WINDOW_SHAPE) + 1) / _BOX_CELLS)
_SIZE_WEIGHTS = SizeWeights(
    np.exp(-(_LOG_SCALES**2).sum(0) / 2) * ((_LOG_SCALES > -0.7) & (_LOG_SCALES < 0.5)).all(0), 1
)
"""Allows from 0.5 to 1.6 times the box's sides."""


def refine_by_component(box: Array, scores: Array) -> Array:
    """Move `box`, in patches, towards the high-scoring connected component that it covers most.

    `scores` is the (rows, columns) map. This restores thin parts such as legs, which the search
    cuts off because they lower a box's mean score.
    """
    positive_scores = scores.clip(0)
    box_scores = positive_scores * compute_cell_coverage(box, scores.shape)
    factor = _UPSAMPLING_FACTOR
    upsampled = cv2.resize(
        positive_scores, None, fx=factor, fy=factor, interpolation=cv2.INTER_LINEAR
    )
    mask = upsampled > (box_scores * positive_scores).sum() / max(box_scores.sum(), 1e-9) / 2
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(
        mask.astype(np.uint8), connectivity=4
    )
    coverage = compute_cell_coverage(box * factor, upsampled.shape) * mask
    covered_areas = np.bincount(labels.ravel(), coverage.ravel())
    left, top, width, height, _ = statistics[covered_areas.argmax()]
    component_box = np.array([left, top, left + width, top + height]) / factor
    if not covered_areas.any() or elementwise_box_iou(component_box, box) < _MIN_COMPONENT_IOU:
        return box
    area = (box[2:] - box[:2]).prod()
    weight = _REFINEMENT_WEIGHT * area / (area + SMALL_BOX_AREA)
    return np.asarray(box + weight * (component_box - box))


def refine_by_colour(box: Array, rgb: Array) -> Array:
    """Move `box`, in the pixels of `rgb`, towards the region that has its centre's colours.

    The foreground and the background are each modelled by one Gaussian over RGB.
    """
    cell_size = np.maximum(box[2:] - box[:2], 1) / _BOX_CELLS
    origin = box[:2] - _BOX_CELLS * cell_size
    oversampling = int(np.clip(cell_size.min(), 1, 3))
    step = cell_size / oversampling
    window = cv2.warpAffine(
        rgb,
        np.column_stack([np.diag(step), origin + step / 2 - 0.5]),
        (3 * _BOX_CELLS * oversampling,) * 2,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    colours = cv2.resize(window, _WINDOW_SHAPE, interpolation=cv2.INTER_AREA).reshape(-1, 3)
    foreground = _compute_log_density(colours, _FOREGROUND_WEIGHTS.ravel())
    logits = foreground - _compute_log_density(colours, _BACKGROUND_WEIGHTS.ravel())
    scores = (1 + np.tanh(logits / 2)).reshape(_WINDOW_SHAPE) * _CENTRE_PRIOR
    for _, cell_box in find_boxes_above(scores.astype(np.float32), _SIZE_WEIGHTS):
        refined_box = cell_box * np.tile(cell_size, 2) + np.tile(origin, 2)
        return np.asarray(box + _REFINEMENT_WEIGHT * (refined_box - box))
    return box


def _compute_log_density(colours: Array, weights: Array) -> Array:
    """Fit a Gaussian to weighted (n, 3) colours, and return their unnormalized log densities."""
    offsets = colours - np.average(colours, 0, weights)
    covariance = (offsets.T * weights) @ offsets / weights.sum()
    covariance += _COLOUR_NOISE_VARIANCE * np.eye(3)
    squared_distances = (offsets @ np.linalg.inv(covariance) * offsets).sum(1)
    return np.asarray(-(squared_distances + np.linalg.slogdet(covariance)[1]) / 2)
