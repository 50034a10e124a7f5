"""Label assignment and the training losses. Both heads' class targets are IoU-aware.

`gt_boxes` is (image, object, 4) and `gt_labels` is (image, object), as in a `TrainingBatch`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from esslocal.detectors.neural.augmentation import IGNORED_LABEL, PADDING_LABEL
from esslocal.detectors.neural.heads import ROI_SCALE
from esslocal.detectors.neural.mask_search import find_best_boxes
from esslocal.detectors.neural.network import DENSE_STRIDE, DenseOutput, Network
from esslocal.detectors.neural.tensor_ops import (
    compute_cell_coverage,
    elementwise_box_iou,
    enclose_boxes,
    expand_boxes,
    get_box_centres,
    get_box_sizes,
)

_ASSIGNER_TOP_K = 9
"""Positive cells per object. More converge faster, but make scores reflect box quality less."""
_HARD_PROPOSAL_COUNT = 24
"""The number of the dense head's boxes per batch on which the RoI head is trained."""
_JITTERED_GT_COUNT = 30
"""The number of jittered ground-truth boxes per batch on which the RoI head is trained."""
_GT_JITTER_STD = 0.2
"""The jitter's nominal standard deviation, as a fraction of the box's sides."""
_GT_MERGE_PROBABILITY = 0.2
"""The probability that a box is replaced by the box enclosing it and a second object. More of this
or of jitter teaches the RoI head to correct worse proposals, at a cost in precision."""
_ROI_POSITIVE_IOU = 0.35
"""A box whose IoU with an object exceeds this is trained to predict that object's mask."""


class Assignment(NamedTuple):
    """The dense head's targets. Each field is (image, cell)."""

    matched_gt_indices: Tensor
    """The index of each positive cell's object."""
    normalized_alignment: Tensor
    """The cell's alignment metric over the maximum for its object; 0 for a negative cell."""
    ious: Tensor
    """The IoU of the cell's predicted box with the matched object."""
    is_valid: Tensor
    """False for a negative cell in an ignored region."""


def compute_loss(
    network: Network, features: Tensor | None, images: Tensor, gt_boxes: Tensor, gt_labels: Tensor
) -> Tensor:
    """Return the sum of all losses on a batch of `images` with any transformer `features`."""
    convnet_maps = network.convnet(images)  # Its depthwise convolutions are slower in bfloat16.
    dense, maps = network.run_dense_head(convnet_maps, features)
    dense_loss, sampling_weights = compute_dense_loss(dense, gt_boxes, gt_labels)
    normalized_gt_boxes = gt_boxes / dense.image_extent
    presence_loss = compute_presence_loss(maps.presence_logits, normalized_gt_boxes, gt_labels)
    proposals = dense.clip_boxes(dense.boxes.detach())
    boxes = _sample_training_boxes(proposals, sampling_weights, gt_boxes, gt_labels)
    logits, mask_logits = network.run_roi_head(dense, maps, boxes)
    roi_loss = compute_roi_loss(logits, mask_logits, boxes, gt_boxes, gt_labels)
    loss = dense_loss + presence_loss + roi_loss
    if network.selector is not None:
        objectness_logits = network.selector(convnet_maps[1])
        loss = loss + compute_objectness_loss(objectness_logits, normalized_gt_boxes, gt_labels)
    return loss


def assign_labels(
    dense: DenseOutput, probabilities: Tensor, gt_boxes: Tensor, gt_labels: Tensor
) -> Assignment:
    """Assign to each object the top k cells inside it, by task alignment (Feng et al., 2021).

    The alignment metric combines the IoU of a cell's box, its (image, cell, class) `probabilities`
    and its distance from the object's centre. A cell that several objects select goes to the one
    with the highest IoU.
    """
    ious = elementwise_box_iou(gt_boxes[:, :, None], dense.boxes[:, None])
    # The minimum ensures that a tiny object contains a cell's centre.
    half_sizes = (get_box_sizes(gt_boxes) / 2).clamp(min=0.75 * DENSE_STRIDE)
    offsets = (dense.anchor_points - get_box_centres(gt_boxes)[:, :, None]).abs()
    offsets = offsets / half_sizes[:, :, None]
    is_inside = offsets.amax(-1) < 1
    scores = _gather_rows(probabilities.transpose(1, 2), gt_labels.clamp(min=0))
    centre_prior = (-1.5 * offsets.square().sum(-1)).exp()
    alignment_metric = (ious + 0.02) ** 3 * (scores + 0.02).sqrt() * centre_prior
    is_candidate = is_inside & (gt_labels >= 0)[..., None]
    top_metrics, top_cells = (alignment_metric * is_candidate).topk(_ASSIGNER_TOP_K)
    top_metrics = top_metrics / top_metrics[..., :1].clamp(min=1e-20)
    alignment = torch.zeros_like(alignment_metric).scatter_(-1, top_cells, top_metrics)
    gt_indices = ((alignment > 0) * (ious + 1e-3)).argmax(1, keepdim=True)
    alignment, ious = alignment.gather(1, gt_indices)[:, 0], ious.gather(1, gt_indices)[:, 0]
    is_ignored = (is_inside & (gt_labels == IGNORED_LABEL)[..., None]).any(1)
    return Assignment(gt_indices[:, 0], alignment, ious, ~is_ignored | (alignment > 0))


def compute_dense_loss(
    dense: DenseOutput, gt_boxes: Tensor, gt_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the dense head's quality focal loss (Li et al., 2020) plus its GIoU loss.

    Also returns (image, cell) weights for sampling proposals, which favour hard negatives.
    """
    probabilities = dense.logits.sigmoid()
    with torch.no_grad():
        gt_indices, alignment, ious, is_valid = assign_labels(
            dense, probabilities, gt_boxes, gt_labels
        )
        is_positive, class_count = alignment > 0, probabilities.shape[-1]
        targets = _encode_one_hot(gt_labels.gather(1, gt_indices), class_count, ious * is_positive)
        box_weights = is_positive * (alignment + 0.2)
        sampling_weights = (probabilities.amax(-1) * is_valid + 1e-4) ** 2 / (1 + 3 * is_positive)
    focal = _compute_cross_entropy(dense.logits, targets) * (probabilities - targets).square()
    giou = elementwise_box_iou(dense.boxes, _gather_rows(gt_boxes, gt_indices), generalized=True)
    class_loss = (focal.sum(-1) * is_valid).sum() / is_positive.sum().clamp(min=8)
    box_loss = ((1 - giou) * box_weights).sum() / box_weights.sum().clamp(min=1)
    return 2 * (class_loss + box_loss), sampling_weights


def compute_presence_loss(logits: Tensor, gt_boxes: Tensor, gt_labels: Tensor) -> Tensor:
    """Compute the cross-entropy against the fraction of each patch that each class's boxes cover.

    `logits` is (image, class, rows, columns), and here `gt_boxes` is normalized.
    """
    coverage = compute_cell_coverage(gt_boxes, *logits.shape[2:])
    one_hot_labels = _encode_one_hot(gt_labels, logits.shape[1], gt_boxes.new_ones(()))
    targets = (one_hot_labels.mT @ coverage).clamp(max=1)
    weights = 1 - ((gt_labels == IGNORED_LABEL).float()[:, None] @ coverage).clamp(max=1)
    return _compute_map_loss(logits, targets, weights)


def compute_objectness_loss(logits: Tensor, gt_boxes: Tensor, gt_labels: Tensor) -> Tensor:
    """Compute the patch selector's cross-entropy. A quarter of a patch in a box makes it positive.

    `logits` is (image, 1, rows, columns), and here `gt_boxes` is normalized.
    """
    coverage = compute_cell_coverage(gt_boxes, *logits.shape[2:])
    targets = (4 * (gt_labels != PADDING_LABEL).float()[:, None] @ coverage).clamp(max=1)
    return _compute_map_loss(logits, targets, 1)


def _compute_map_loss(logits: Tensor, targets: Tensor, weights: Tensor | float) -> Tensor:
    """Return the weighted cross-entropy of all patches, per positive patch."""
    losses = _compute_cross_entropy(logits.flatten(2), targets) * weights
    return losses.sum() / targets.sum().clamp(min=30)


def _sample_training_boxes(
    proposals: Tensor, sampling_weights: Tensor, gt_boxes: Tensor, gt_labels: Tensor
) -> Tensor:
    """Sample the RoI head's (image, box, 4) inputs from `proposals` and the ground truth."""
    batch_size = len(gt_boxes)
    cells = torch.multinomial(sampling_weights.nan_to_num(1), _HARD_PROPOSAL_COUNT // batch_size)
    gt_indices = torch.multinomial(
        (gt_labels >= 0) + 1e-9, _JITTERED_GT_COUNT // batch_size * 2, replacement=True
    )
    objects, partners = _gather_rows(gt_boxes, gt_indices).chunk(2, 1)
    should_merge = torch.rand_like(objects[..., :1]) < _GT_MERGE_PROBABILITY
    objects = torch.where(should_merge, enclose_boxes(objects, partners), objects)
    stds = _GT_JITTER_STD * (torch.rand_like(objects[..., :1]) + 0.3)
    boxes = [_jitter_boxes(_gather_rows(proposals, cells), 0.04), _jitter_boxes(objects, stds)]
    top_left, bottom_right = torch.cat(boxes, 1).chunk(2, -1)
    return torch.cat([top_left, torch.maximum(bottom_right, top_left + 2)], -1)


def _jitter_boxes(boxes: Tensor, std: float | Tensor) -> Tensor:
    """Add Gaussian noise to each edge, with `std` as a fraction of the box's side."""
    return boxes + torch.randn_like(boxes) * std * get_box_sizes(boxes).repeat(1, 1, 2)


def compute_roi_loss(
    logits: Tensor, mask_logits: Tensor, boxes: Tensor, gt_boxes: Tensor, gt_labels: Tensor
) -> Tensor:
    """Compute the cross-entropy of the RoI head's outputs for (image, box, 4) `boxes`.

    The mask target is the ground-truth box with the highest IoU. The class target increases with
    the IoU between that box and the one that the exact search finds in the predicted mask.
    """
    with torch.no_grad():
        ious = elementwise_box_iou(boxes[:, :, None], gt_boxes[:, None])
        ious, gt_indices = (ious * (gt_labels != PADDING_LABEL)[:, None]).max(-1)
        ious, labels = ious.flatten(), gt_labels.gather(1, gt_indices).flatten()
        rois, mask_size = expand_boxes(boxes, ROI_SCALE).flatten(0, 1), mask_logits.shape[-1]
        target_boxes = _gather_rows(gt_boxes, gt_indices).flatten(0, 1) - rois[:, :2].repeat(1, 2)
        target_boxes = target_boxes * mask_size / get_box_sizes(rois).repeat(1, 2)
        refined_ious = elementwise_box_iou(find_best_boxes(mask_logits).float(), target_boxes)
        quality = ((refined_ious - 0.25) / 0.65).clamp(0, 1) * (ious > 0.2)
        is_positive = (ious > _ROI_POSITIVE_IOU) & (labels >= 0)
        is_valid = (labels >= 0) | (ious < 0.3)
    class_targets = _encode_one_hot(labels, logits.shape[-1], quality)
    class_losses = _compute_cross_entropy(logits, class_targets).sum(-1)
    mask_targets = compute_cell_coverage(target_boxes / mask_size, mask_size, mask_size)
    mask_losses = _compute_cross_entropy(mask_logits.flatten(1), mask_targets).mean(1)
    losses = class_losses * is_valid / 2 + 6 * mask_losses * is_positive
    return losses.sum() / is_positive.sum().clamp(min=4)


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select from (image, row, column) `values` the rows at (image, n) `indices`."""
    return values.take_along_dim(indices[..., None], 1)


def _encode_one_hot(labels: Tensor, class_count: int, values: Tensor) -> Tensor:
    """Put `values` at index `labels` of a new last axis. A negative label gives all zeros."""
    is_label = labels[..., None] == torch.arange(class_count, device=labels.device)
    return is_label * values[..., None]


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
