"""Precision-recall curves and average precision (AP)."""

import numpy as np

from esslocal.utils.types import Array

_VOC_RECALL_LEVELS = np.append(np.arange(6) * 0.1, 1 - np.arange(4, -1, -1) * 0.1)
"""MATLAB's `0:0.1:1`, whose upper half counts down from 1. `np.arange(11) * 0.1` exceeds 0.6 and
0.7 by a rounding error, so a recall of exactly 3/5 or 7/10 would not reach its level.
"""
_RECALL_LEVELS_BY_PROTOCOL = {
    "voc2006": _VOC_RECALL_LEVELS,
    "voc2007": _VOC_RECALL_LEVELS,
    "coco": np.linspace(0, 1, 101),
}


def compute_pr_curve(
    true_positive: Array, false_positive: Array, gt_count: float | Array
) -> tuple[Array, Array]:
    """Compute the (recall, precision) arrays, with one point per true positive.

    `true_positive` and `false_positive` are (..., n), by descending detection score, and
    `gt_count` is the (...) number of objects. They are masks or, with one row per bootstrap
    resample, the number of times that each detection's image was drawn.
    """
    is_true_positive = true_positive.any(axis=tuple(range(true_positive.ndim - 1)))
    tp_counts = true_positive[..., is_true_positive].cumsum(axis=-1)
    fp_counts = false_positive.cumsum(axis=-1)[..., is_true_positive]
    recall = tp_counts / np.maximum(gt_count, 1)[..., None]
    return recall, tp_counts / np.maximum(tp_counts + fp_counts, 1)


def interpolate_precision(
    true_positive: Array, false_positive: Array, gt_count: int, recall_levels: Array
) -> Array:
    """Compute the highest precision at or beyond each of `recall_levels`; 0 if it is not reached.

    The other arguments describe one curve, as for `compute_pr_curve`.
    """
    recall, precision = compute_pr_curve(true_positive, false_positive, gt_count)
    envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    return np.asarray(envelope[np.searchsorted(recall, recall_levels)])


def compute_average_precisions(
    true_positive: Array, false_positive: Array, gt_count: float | Array, protocol: str
) -> Array:
    """Compute the mean interpolated precision of each curve, or NaN where `gt_count` is 0.

    The interpolated precision at recall r is the highest precision at any recall of r or more.
    `voc2010` integrates it over all recalls, and the other protocols average it over fixed recall
    levels. The other arguments are those of `compute_pr_curve`.
    """
    recall, precision = compute_pr_curve(true_positive, false_positive, gt_count)
    envelope = np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
    level_count = 1
    if protocol != "voc2010":  # Measure recall in the number of levels reached.
        levels = _RECALL_LEVELS_BY_PROTOCOL[protocol]
        recall, level_count = np.searchsorted(levels, recall, "right"), len(levels)
    widths = recall.copy()
    widths[..., 1:] -= recall[..., :-1]
    return np.where(gt_count, (widths * envelope).sum(axis=-1) / level_count, np.nan)


def compute_average_precision(
    true_positive: Array, false_positive: Array, gt_count: float, protocol: str
) -> float:
    """Compute the AP of one curve, as `compute_average_precisions` does."""
    return float(compute_average_precisions(true_positive, false_positive, gt_count, protocol))
