"""The detection network: its backbones, a dense head, an RoI head and the exact search."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.backbones.convnet import ConvNet, PixelStem
from esslocal.backbones.dinov2 import OUTPUT_LAYER_COUNT, VisionTransformer
from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.detectors.neural import patch_selection
from esslocal.detectors.neural.heads import ROI_SCALE, DenseHead, FeatureMaps, RoIHead
from esslocal.detectors.neural.mask_search import find_mask_boxes
from esslocal.detectors.neural.metadata import COARSE_STRIDE, HeadConfig, ResizeConfig
from esslocal.detectors.neural.postprocessing import (
    apply_fast_nms,
    find_nonempty_indices,
    select_proposals,
)
from esslocal.detectors.neural.tensor_ops import (
    compute_cell_coverage,
    expand_boxes,
    get_box_sizes,
    roi_average_pool,
    to_image_coordinates,
)

DENSE_STRIDE = COARSE_STRIDE // 2

_REFINE_SCORE_THRESHOLD = 0.15
"""The score from which a box gets further passes. Lower values add little AP and much time."""
_CLASS_AGNOSTIC_WEIGHT = 0.25
"""The weight of the RoI head's top score in each of its class scores. At 0, it can veto a class
that it confuses with another; at 1, it has no effect on the choice of class."""
_PRESENCE_EXPONENT = 0.3
"""The exponent of class presence in a box's score. Higher values miss tiny objects."""
_PRESENCE_BOX_SCALE = 0.7
"""The fraction of a box's sides over which presence is averaged. More includes background."""
_DUPLICATE_IOU = 0.7
"""A box gets no further passes if the first pass has moved it this close to a better one."""
_ROI_BATCH_SIZE = 32
"""PyTorch caches a convolution plan and its memory for every batch size, so sizes are bounded."""


class DenseOutput(NamedTuple):
    """The dense head's predictions in working pixels, with the cells in row-major order."""

    logits: Tensor
    """(image, cell, class)"""
    boxes: Tensor
    """(image, cell, 4)"""
    anchor_points: Tensor
    """(cell, 2): each cell's centre."""

    @property
    def image_extent(self) -> Tensor:
        """The image's (width, height, width, height)."""
        return (self.anchor_points[-1] + DENSE_STRIDE / 2).repeat(2)

    def clip_boxes(self, boxes: Tensor) -> Tensor:
        """Clip (..., 4) `boxes` to the image."""
        return torch.minimum(boxes.clamp(min=0), self.image_extent)


class RoIOutput(NamedTuple):
    """The RoI head's predictions for one image, in working pixels."""

    rois: Tensor
    """(n, 4)"""
    scores: Tensor
    """(n, class), from 0 to 1."""
    mask_logits: Tensor
    """(n, m, m): the logit that each cell of an RoI is inside the object's box."""
    boxes: Tensor
    """(n, 4): the box with the maximum sum of mask logits."""


class Network(nn.Module):
    """A two-stage detector, from pixels to boxes with class scores.

    The `convnet` locates objects. If there is a `transformer`, it recognizes them, in the patches
    that the `selector` chooses. A high-scoring proposal goes through the RoI head `passes` times,
    each time at the previous pass's box.
    """

    proposal_score_threshold = 0.2
    proposal_iou_threshold = 0.6
    """A lower score or a higher IoU gives more RoIs, which add little AP and much time."""
    max_window_patches = 28
    """The longest side of an attention window. A larger one is slower, and is so unlike a training
    crop that neighbouring objects merge. A smaller one splits more objects."""

    def __init__(
        self,
        transformer: VisionTransformer | None,
        convnet: ConvNet,
        head_config: HeadConfig,
        resize_config: ResizeConfig,
        class_count: int,
        passes: int,
    ) -> None:
        super().__init__()
        self.transformer, self.convnet = transformer, convnet
        *channels, hidden_size = convnet.channels
        self.patch_fraction = resize_config.patch_fraction
        layer_count, self.max_window_side = 1, 2 * resize_config.tile_size
        if transformer:
            transformer.requires_grad_(False)
            channels, hidden_size = convnet.channels, transformer.config.hidden_size
            layer_count = OUTPUT_LAYER_COUNT
            self.max_window_side = self.max_window_patches * PATCH_SIZE
        self.median_object_size, self.passes = resize_config.median_object_size, passes
        self.dense_head = DenseHead(
            head_config, self.median_object_size, channels, layer_count, hidden_size, class_count
        )
        self.roi_head = RoIHead(head_config, class_count)
        is_sparse = self.patch_fraction < 1
        self.selector = patch_selection.PatchSelector(channels[1]) if is_sparse else None
        self.stride = max(*convnet.strides, COARSE_STRIDE)
        """The sides of a working image must be multiples of this."""
        self.use_bfloat16 = False
        """Whether the transformer and the heads run under bfloat16 autocast."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the heads' hidden layers. Boxes and scores are always float32."""
        return torch.bfloat16 if self.use_bfloat16 else torch.float32

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.roi_head.parameters()).device

    def list_heads(self) -> list[nn.Module]:
        """List the modules that are not a pretrained backbone."""
        stem = self.convnet if isinstance(self.convnet, PixelStem) else None
        modules = self.dense_head, self.roi_head, self.selector, stem
        return [module for module in modules if module is not None]

    def list_class_layers(self) -> list[nn.Module]:
        """List the layers whose weights have rows for each class."""
        return [
            self.dense_head.classifier[-1],
            self.dense_head.linear_classifier,
            self.dense_head.presence_classifier,
            self.roi_head.classifier,
        ]

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype) if self.use_bfloat16 else nullcontext()

    def compute_priorities(self, convnet_maps: Sequence[Tensor]) -> Tensor:
        """Return each patch's (image, rows, columns) priority for the transformer."""
        assert self.selector is not None
        return patch_selection.compute_priorities(self.selector(convnet_maps[1]))

    def run_transformer(self, images: Tensor, patch_indices: Tensor | None = None) -> Tensor:
        """Compute the features of (image, height, width, 3) uint8 RGB, as `dtype`.

        With (image, k) `patch_indices`, only those patches are encoded.
        """
        assert self.transformer is not None
        with self._autocast():
            if patch_indices is None:
                features: Tensor = self.transformer(images)
            else:
                features = patch_selection.encode_sparsely(self.transformer, images, patch_indices)
        return features.to(self.dtype)

    def _encode_windows(
        self, windows: Tensor, convnet_maps: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | float]:
        """Run the transformer on each window separately, and join the features into one map.

        Also returns, for each cell of the dense head, 1 if its patch was encoded and otherwise 0.
        """
        window_rows, height, window_columns, width, _ = windows.shape
        images = windows.transpose(1, 2).flatten(0, 1)
        if self.selector is None:
            return _join_windows(self.run_transformer(images), windows), 1.0
        shape = window_rows, height // PATCH_SIZE, window_columns, width // PATCH_SIZE
        priorities = self.compute_priorities(convnet_maps).reshape(shape).transpose(1, 2)
        priorities = priorities.flatten(2).flatten(0, 1)
        indices = patch_selection.select_patches(priorities, self.patch_fraction)
        is_encoded = torch.zeros_like(priorities).scatter(1, indices, 1).unflatten(1, shape[1::2])
        is_encoded = _join_windows(is_encoded[:, None], windows)
        is_encoded = functional.interpolate(is_encoded, scale_factor=2.0).flatten()
        return _join_windows(self.run_transformer(images, indices), windows), is_encoded

    def run_dense_head(
        self, convnet_maps: Sequence[Tensor], features: Tensor | None
    ) -> tuple[DenseOutput, FeatureMaps]:
        """Predict from the `convnet_maps` and any transformer `features` of the same images."""
        if features is None:
            *convnet_maps, features = convnet_maps
        with self._autocast():
            logits, log_distances, maps = self.dense_head(convnet_maps, features)
        rows, columns = (torch.arange(count, device=logits.device) for count in logits.shape[2:])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        points = ((cells + 0.5) * DENSE_STRIDE).flatten(0, 1)
        logits = logits.flatten(2).transpose(1, 2)
        log_distances = log_distances.flatten(2).transpose(1, 2)
        distances = log_distances.clamp(-5, 5).exp() * (self.median_object_size / 2)
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)
        return DenseOutput(logits, boxes, points), maps

    def run_roi_head(
        self, dense: DenseOutput, maps: FeatureMaps, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the RoI head on (image, box, 4) `boxes` in working pixels; see `RoIHead.forward`."""
        log_sizes = (get_box_sizes(boxes).clamp(min=1) / self.median_object_size).log()
        with self._autocast():
            logits, mask_logits = self.roi_head(maps, boxes / dense.image_extent, log_sizes)
        return logits, mask_logits

    def forward(self, image: Tensor, windows: Tensor) -> RoIOutput:
        """Predict from the working `image` and the `windows` that `Preprocessor` returns."""
        convnet_maps = self.convnet(image[None])
        features, is_encoded = (
            self._encode_windows(windows, convnet_maps) if self.transformer else (None, 1.0)
        )
        dense, maps = self.run_dense_head(convnet_maps, features)

        cell_scores = dense.logits[0].sigmoid()
        thresholds = self.proposal_score_threshold, self.proposal_iou_threshold
        objectness = cell_scores.amax(1) * is_encoded  # Scores elsewhere are unreliable.
        cells, proposals = select_proposals(objectness, dense.boxes[0], *thresholds)
        dense_scores = cell_scores[cells]
        output = self._run_roi_pass(dense, maps, proposals, dense_scores)
        if self.passes > 1:
            top_scores = output.scores.amax(1)
            threshold = top_scores.max().clamp(max=_REFINE_SCORE_THRESHOLD)
            is_distinct = self._find_distinct_boxes(top_scores, output.boxes)
            indices = find_nonempty_indices((top_scores >= threshold) & is_distinct)
            refined = RoIOutput(*(field[indices] for field in output))
            for _ in range(self.passes - 1):
                boxes = self._get_next_proposals(refined)
                refined = self._run_roi_pass(dense, maps, boxes, dense_scores[indices])
            for field, refined_field in zip(output, refined, strict=True):
                field[indices] = refined_field
        scores = output.scores * self._compute_score_factors(dense, maps, proposals, output)
        return output._replace(scores=scores, boxes=dense.clip_boxes(output.boxes))

    def _run_roi_pass(
        self, dense: DenseOutput, maps: FeatureMaps, boxes: Tensor, dense_scores: Tensor
    ) -> RoIOutput:
        """Run the RoI head and the exact search on one image's (n, 4) `boxes`."""
        boxes = dense.clip_boxes(boxes)
        batches = [boxes] if torch.compiler.is_exporting() else boxes.split(_ROI_BATCH_SIZE)
        outputs = [self.run_roi_head(dense, maps, batch[None]) for batch in batches]
        logits, mask_logits = map(torch.cat, zip(*outputs, strict=True))
        rois = expand_boxes(boxes, ROI_SCALE)
        boxes = to_image_coordinates(find_mask_boxes(mask_logits), rois)
        return RoIOutput(rois, _combine_scores(dense_scores, logits), mask_logits, boxes)

    def _find_distinct_boxes(self, scores: Tensor, boxes: Tensor) -> Tensor:
        return apply_fast_nms(scores, boxes, _DUPLICATE_IOU)[0]

    def _get_next_proposals(self, output: RoIOutput) -> Tensor:
        return output.boxes

    def _compute_score_factors(
        self, dense: DenseOutput, maps: FeatureMaps, proposals: Tensor, output: RoIOutput
    ) -> Tensor:
        corners = output.boxes - output.rois[:, :2].repeat(1, 2)
        mask_boxes = corners / (get_box_sizes(output.rois).repeat(1, 2) + 1e-6)
        factors = compute_mask_iou(output.mask_logits, mask_boxes)[:, None]
        if self.transformer is None or self.selector is not None:
            return factors  # Presence helps only if the transformer has encoded every patch.
        boxes = output.boxes / dense.image_extent
        return factors * compute_presence_factors(maps.presence_logits, boxes)


def _join_windows(maps: Tensor, windows: Tensor) -> Tensor:
    """Join (window, channel, rows, columns) `maps` of `windows` into one map with a batch axis."""
    maps = maps.permute(0, 2, 3, 1).unflatten(0, (windows.shape[0], windows.shape[2]))
    return maps.transpose(1, 2).flatten(2, 3).flatten(0, 1)[None].permute(0, 3, 1, 2)


def compute_mask_iou(mask_logits: Tensor, boxes: Tensor) -> Tensor:
    """Compute the soft IoU of (n, m, m) masks with (n, 4) `boxes`, in fractions of their sides.

    It is near 1 if the mask is a sharp rectangle, whose box is more likely to be accurate.
    """
    box_masks = compute_cell_coverage(boxes, *mask_logits.shape[1:])
    masks = mask_logits.flatten(1).sigmoid()
    intersection = box_masks * masks
    return intersection.sum(1) / ((box_masks + masks - intersection).sum(1) + 1e-6)


def compute_presence_factors(presence_logits: Tensor, boxes: Tensor) -> Tensor:
    """Compute (n, class) score factors from the mean class presence in (n, 4) normalized `boxes`.

    Presence is linear in pretrained features, so it overfits less than the heads do.
    """
    centre_boxes = expand_boxes(boxes, _PRESENCE_BOX_SCALE)
    return (
        roi_average_pool(centre_boxes[None], presence_logits.sigmoid())[0][0] ** _PRESENCE_EXPONENT
    )


def _combine_scores(dense_scores: Tensor, roi_logits: Tensor) -> Tensor:
    """Return the geometric mean of the two heads' (n, class) probabilities."""
    roi_scores, weight = roi_logits.sigmoid(), _CLASS_AGNOSTIC_WEIGHT
    roi_scores = (1 - weight) * roi_scores + weight * roi_scores.amax(1, keepdim=True)
    return (dense_scores * roi_scores).sqrt()
