"""Non-maximum suppression (NMS) of proposals and of detections, as operations that ONNX has."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import nms

from esslocal.detectors.neural.metadata import MIN_RAW_SCORE, NESTING_PENALTY, VOTING_IOU
from esslocal.detectors.neural.tensor_ops import (
    compute_intersection,
    elementwise_box_iou,
    get_box_sizes,
)

_MIN_PROPOSAL_SCORE = 0.04
_PRE_NMS_TOP_K = 150
"""The top k cells enter from `_MIN_PROPOSAL_SCORE`. More cells add little AP and much time."""


def find_nonempty_indices(mask: Tensor) -> Tensor:
    """Return the indices at which the (n,) `mask` is true. It must be true somewhere."""
    indices = mask.nonzero()[:, 0]
    _declare_nonempty(indices)
    return indices


def _declare_nonempty(indices: Tensor) -> None:
    """Bound the length for the tracer, whose own upper bound would overflow when multiplied."""
    torch._check(indices.shape[0] > 0)
    torch._check(indices.shape[0] < 2**31)


def apply_fast_nms(scores: Tensor, boxes: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Apply Fast NMS (Bolya et al., 2019), in which a suppressed box still suppresses others.

    `scores` is (n,) and `boxes` is (n, 4). Returns the (n,) mask of the kept boxes, and the (n, n)
    mask of the pairs whose IoU exceeds `iou_threshold`.
    """
    is_duplicate = elementwise_box_iou(boxes[:, None], boxes[None]) > iou_threshold
    return ~(is_duplicate & (scores[None] > scores[:, None])).any(1), is_duplicate


def select_proposals(
    scores: Tensor, boxes: Tensor, score_threshold: float, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    """Select proposals by Fast NMS, with box voting weighted by score².

    `scores` is (n,) and `boxes` is (n, 4). Every box from `score_threshold` enters NMS. Returns the
    (k,) indices of the kept boxes and their (k, 4) voted coordinates. The best box is always kept.
    """
    top_scores = functional.pad(scores, (0, _PRE_NMS_TOP_K)).topk(_PRE_NMS_TOP_K).values
    threshold = top_scores[-1].clamp(_MIN_PROPOSAL_SCORE, score_threshold)
    candidates = find_nonempty_indices(scores >= torch.minimum(threshold, top_scores[0]))
    scores, boxes = scores[candidates], boxes[candidates]
    is_kept, is_duplicate = apply_fast_nms(scores, boxes, iou_threshold)
    keep = find_nonempty_indices(is_kept)
    return candidates[keep], _vote_boxes(boxes, is_duplicate[keep] * scores**2)


def select_detections(
    boxes: Tensor, scores: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply greedy per-class NMS and box voting, and lower the scores of nested boxes.

    `boxes` is (n, 4) and not negative, and `scores` is (n, class). Returns (k, 4) boxes, (k,)
    scores and (k,) class indices. The best box is kept even if it scores below `MIN_RAW_SCORE`.
    """
    class_count, scores = scores.shape[1], scores.flatten()
    candidates = find_nonempty_indices(scores >= scores.max().clamp(max=MIN_RAW_SCORE))
    labels, scores = candidates % class_count, scores[candidates]
    boxes = boxes[candidates // class_count]
    # Moving each class to a region of its own keeps boxes of different classes from overlapping.
    separated = boxes + labels[:, None] * (boxes.max() + 1)
    keep = nms(separated, scores, iou_threshold)
    _declare_nonempty(keep)
    is_voter = elementwise_box_iou(separated[keep, None], separated[None]) >= VOTING_IOU
    boxes, scores, labels = _vote_boxes(boxes, is_voter * scores**2), scores[keep], labels[keep]
    return boxes, scores * (1 - NESTING_PENALTY * _compute_nesting(boxes, scores, labels)), labels


def _vote_boxes(boxes: Tensor, weights: Tensor) -> Tensor:
    """Average the (n, 4) `boxes` with each row of the (k, n) `weights`."""
    weights = weights + 1e-12
    return weights @ boxes / weights.sum(1, keepdim=True)


def _compute_nesting(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Measure, from 0 to 1, how far each box is inside a higher-scoring box of its class."""
    is_higher = (scores > scores[:, None]) & (labels == labels[:, None])
    intersections = (compute_intersection(boxes[:, None], boxes[None]) * is_higher).amax(1)
    widths, heights = get_box_sizes(boxes).unbind(1)
    return ((intersections / (widths * heights + 1e-6) - 0.5) / 0.4).clamp(0, 1)
