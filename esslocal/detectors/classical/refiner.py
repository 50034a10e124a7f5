"""The refiner (§5.2, §5.3): an MLP that classifies each proposal and regresses its box."""

from collections.abc import Sequence

import numpy as np

from esslocal.box_ops import (
    batched_nms_with_voting,
    box_iou,
    clip_boxes_to_image,
    nms,
    sort_corners,
)
from esslocal.detectors.classical import mlp
from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.settings import GEOMETRY_FEATURE_COUNT, ClassicalConfig
from esslocal.detectors.interface import Journal
from esslocal.features.pooling import BoxPooler, make_pooling_regions
from esslocal.utils.types import Array, Arrays, Size

_GT_BOXES_PER_IMAGE = 12
"""The jittered ground-truth boxes that one image contributes to a training step."""
_PROPOSALS_PER_IMAGE = 20
"""The proposals that one image contributes to a training step."""
_BOX_DELTA_SCALE = 5.0
"""A box delta is this multiple of an edge's displacement, in units of the box's side."""
_MIN_REGRESSION_IOU = 0.25
"""A box has a regression target if its IoU with a ground-truth box is above this."""
_MIN_PROBABILITY = 0.002
"""The score threshold of a detection. Lower adds a little AP, and many detections."""
_MIN_CROWD_SIZE = 60
"""Above this many confident boxes, none is pruned. Lower is slower; higher loses neighbours."""
_MIN_BOXES_AFTER_PRUNING = 20
_PRUNING_NMS_IOU = 0.9
_VOTING_IOU = 0.65
_MIN_SIDE_PIXELS = 4
_BOXES_PER_CHUNK = 128
"""The boxes pooled at once, which bounds memory."""


def fit(
    examples: Sequence[tuple[EncodedSample, Array]],
    class_count: int,
    config: ClassicalConfig,
    rng: np.random.Generator,
    journal: Journal,
    initial_parameters: Arrays | None = None,
) -> Arrays:
    """Train one MLP of the ensemble, and return its parameters.

    Each of the `examples` is paired with its (n, 5) proposals: a box and its sampling weight.
    """

    def sample_batch(index: int) -> mlp.Batch:
        example, proposals = examples[index][0], np.asarray(examples[index][1], np.float64)
        size = (features := example.load_features()).size
        central_boxes = np.array([[0.25, 0.25, 0.75, 0.75]] * 2) * (size * 2)
        box_groups = [_jitter_boxes(central_boxes, 0.5, rng)]
        if len(proposals):
            probabilities = proposals[:, 4] / proposals[:, 4].sum()
            sampled = rng.choice(proposals[:, :4], _PROPOSALS_PER_IMAGE, p=probabilities)
            box_groups.append(_jitter_boxes(sampled, 0.04, rng))
        if len(example.boxes):
            stds = rng.uniform(0.02, 0.3, (_GT_BOXES_PER_IMAGE, 1))
            gt_boxes = rng.choice(example.boxes, _GT_BOXES_PER_IMAGE)
            box_groups.append(_jitter_boxes(gt_boxes, stds, rng))
        boxes = _sanitize_boxes(np.vstack(box_groups), size)
        class_targets, box_deltas = assign_targets(boxes, example, class_count)
        keep = (class_targets[:, 0] < 1) | ~example.is_ignored(boxes)
        inputs = _compute_box_features(BoxPooler(features), boxes[keep], config)
        return mlp.Batch(inputs, class_targets[keep], box_deltas[keep])

    return mlp.fit(len(examples), sample_batch, config.refiner, rng, journal, initial_parameters)


def refine_boxes(
    pooler: BoxPooler,
    boxes: Array,
    ensemble: Sequence[Arrays],
    config: ClassicalConfig,
    keep_crowds: bool,
) -> tuple[Array, Array]:
    """Regress the (n, 4) `boxes` `ranker.passes` times with the mean output of the `ensemble`.

    The lowest-scoring third is pruned between passes, except in a crowd with `keep_crowds`.
    Returns the (k, 4) remaining boxes and their (k, classes) probabilities.
    """
    for remaining_passes in reversed(range(config.ranker.passes)):
        chunk_outputs = []
        for chunk in np.array_split(boxes, len(boxes) // _BOXES_PER_CHUNK + 1):
            inputs = _compute_box_features(pooler, chunk, config)
            member_outputs = [mlp.forward(member, inputs) for member in ensemble]
            chunk_outputs.append(np.mean(member_outputs, axis=0))
        outputs = np.vstack(chunk_outputs)
        probabilities = mlp.softmax(outputs[:, :-4])[:, 1:]
        displacements = outputs[:, -4:] / _BOX_DELTA_SCALE * _compute_edge_scales(boxes)
        boxes = _sanitize_boxes(boxes + displacements, pooler.features.size)
        if remaining_passes:
            boxes = _prune_boxes(boxes, probabilities.max(axis=1), keep_crowds)
    return boxes, probabilities


def select_detections(
    boxes: Array, probabilities: Array, iou_threshold: float, max_detections: int | None = None
) -> tuple[Array, Array, Array]:
    """Apply per-class NMS with box voting to (n, 4) `boxes` with (n, classes) `probabilities`.

    Returns the labels, scores and boxes of at most `max_detections`, by descending score.
    """
    labels, scores, voted_boxes = batched_nms_with_voting(
        boxes, probabilities, iou_threshold, _MIN_PROBABILITY, _VOTING_IOU
    )
    order = np.argsort(-scores, kind="stable")[:max_detections]
    return labels[order], scores[order], voted_boxes[order]


def assign_targets(boxes: Array, example: EncodedSample, class_count: int) -> tuple[Array, Array]:
    """Match each of the (n, 4) `boxes` to the ground-truth box of highest IoU.

    Returns (n, 1 + classes) soft labels, in which the matched class rises linearly from 0 at an IoU
    of 0.35 to 1 at 0.75, and (n, 4) box deltas, which are NaN for an unmatched box.
    """
    class_targets = np.zeros((len(boxes), class_count + 1))
    box_deltas = np.full((len(boxes), 4), np.nan)
    if len(example.boxes):
        ious = box_iou(boxes, example.boxes)
        gt_indices, best_ious = ious.argmax(axis=1), ious.max(axis=1)
        soft_labels = np.clip((best_ious - 0.35) / 0.4, 0, 1)
        class_targets[np.arange(len(boxes)), example.labels[gt_indices] + 1] = soft_labels
        deltas = (
            _BOX_DELTA_SCALE * (example.boxes[gt_indices] - boxes) / _compute_edge_scales(boxes)
        )
        is_matched = best_ious > _MIN_REGRESSION_IOU
        box_deltas[is_matched] = deltas[is_matched]
    class_targets[:, 0] = 1 - class_targets.sum(axis=1)
    return class_targets, box_deltas


def _prune_boxes(boxes: Array, scores: Array, keep_crowds: bool) -> Array:
    keep_count = len(boxes) * 2 // 3
    if keep_crowds and (scores >= 0.5).sum() > min(_MIN_CROWD_SIZE, keep_count):
        keep_count = len(boxes)
    boxes = boxes[np.argsort(-scores, kind="stable")[: max(keep_count, _MIN_BOXES_AFTER_PRUNING)]]
    return np.asarray(boxes[nms(boxes, _PRUNING_NMS_IOU)])


def _compute_box_features(pooler: BoxPooler, boxes: Array, config: ClassicalConfig) -> Array:
    """Return a row per box: its pooled features, then its log size, log aspect and edges."""
    regions = [
        make_pooling_regions(feature.cells, config.ranker.margin)
        for feature in config.features.values()
    ]
    inputs = pooler.pool_boxes(boxes, regions, extra_columns=GEOMETRY_FEATURE_COUNT)
    size = pooler.features.size
    log_sides = np.log(_compute_edge_scales(boxes)[:, :2] / max(size)) + 1.2
    geometry = [log_sides, log_sides[:, :1] - log_sides[:, 1:], 2 * boxes / (size * 2) - 1]
    inputs[:, -GEOMETRY_FEATURE_COUNT:] = 4 * np.hstack(geometry)
    return inputs


def _compute_edge_scales(boxes: Array) -> Array:
    """Return (width, height, width, height) for each box."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def _jitter_boxes(boxes: Array, std: float | Array, rng: np.random.Generator) -> Array:
    return np.asarray(boxes + rng.standard_normal(boxes.shape) * std * _compute_edge_scales(boxes))


def _sanitize_boxes(boxes: Array, size: Size) -> Array:
    """Sort the corners, clip them to an image of `size`, and enforce the minimum side."""
    boxes = clip_boxes_to_image(sort_corners(boxes), size)
    top_left = np.minimum(boxes[:, :2], np.subtract(size, _MIN_SIDE_PIXELS))
    return np.hstack([top_left, np.maximum(boxes[:, 2:], top_left + _MIN_SIDE_PIXELS)])
