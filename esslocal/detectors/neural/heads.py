"""The two detection heads.

The dense head predicts class logits and a box for each cell of a stride-8 map, as in FCOS (Tian et
al., 2019). The RoI head samples a region of interest (RoI) around each proposal and predicts class
logits again, with a mask: the logit that each point of the RoI is inside the object's box. The box
with the maximum sum of mask logits is the maximum-likelihood box.

Every layer's attribute name is either an array name in `model.npz` or a key in `stored_names`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.backbones.layers import PointwiseConv, Residual, build_conv_block
from esslocal.detectors.neural import affinity
from esslocal.detectors.neural.metadata import COARSE_STRIDE, HeadConfig
from esslocal.detectors.neural.tensor_ops import (
    expand_boxes,
    make_unit_grid,
    roi_align,
    roi_average_pool,
)

ROI_SCALE = 1.5
"""An RoI's side over its proposal's. Larger values let edges move further, at lower resolution."""

_LARGE_OBJECT_CELLS = 6.0
"""The object side, in cells of a feature map, from which the next two constants apply unscaled."""
_AFFINITY_DISTANCES = 1, 2, 3, 4, 6, 8, 11, 15
_TRUNK_DILATIONS = 1, 2, 3
_POOLED_ROI_SIZE = 4

_FEATURE_DROPOUT = 0.1
"""The dropout probability of each channel of the semantic features."""


class FeatureMaps(NamedTuple):
    """The (image, channel, rows, columns) maps that the RoI head samples."""

    coarse: Tensor
    """Features at stride 16."""
    fine: Tensor
    """Features at stride 8."""
    detail: Tensor
    """Features of the convolutional network alone, at stride 4."""
    class_logits: Tensor
    """Logits per patch, whose mean over a box is added to the RoI head's class logits."""
    presence_logits: Tensor
    """The logit that a patch is inside a box of each class."""
    normalized_features: Tensor | None
    """The output of `affinity.normalize_features`, which has its own shape, if it is used."""


class OutputConv(nn.Conv2d):
    """A 1 × 1 convolution whose initial output is approximately `bias` everywhere."""

    def __init__(self, in_channels: int, out_channels: int, bias: float = 0.0) -> None:
        super().__init__(in_channels, out_channels, 1)
        nn.init.normal_(self.weight, std=0.002)
        self.bias = nn.Parameter(torch.full([out_channels], bias))

    def forward(self, input: Tensor) -> Tensor:
        """Add the bias in float32, because bfloat16 would round similar scores to ties."""
        return functional.conv2d(input, self.weight).float() + self.bias[:, None, None]


class _Float32Sequential(nn.Sequential):
    """Disables autocast for depthwise convolutions, which train three times slower in bfloat16."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def _build_trunk_block(channels: int, dilation: int) -> nn.Module:
    """Build a residual block of a dilated depthwise convolution and two pointwise ones."""
    depthwise = build_conv_block(
        channels, channels, 5, relu=False, groups=channels, dilation=dilation
    )
    return Residual(
        _Float32Sequential(*depthwise),
        build_conv_block(channels, 2 * channels, 1),
        _build_projection(2 * channels, channels),
    )


def _build_projection(in_channels: int, out_channels: int) -> nn.Module:
    return build_conv_block(in_channels, out_channels, 1, relu=False)


def _scale_distances(distances: Sequence[int], object_cells: float) -> list[int]:
    """Shrink a receptive field for small objects, whose small crops could not train a large one."""
    scale = min(object_cells / _LARGE_OBJECT_CELLS, 1)
    return [max(round(distance * scale), 1) for distance in distances]


class DenseHead(nn.Module):
    """Fuses semantic features with the convolutional network's maps, and predicts at stride 8.

    The *semantic features* are the transformer's, or else the convolutional network's last map.
    They are `layer_count` outputs of `hidden_size` channels. `convnet_channels` are those of the
    other maps, at strides 4, 8 and any coarser ones.
    """

    def __init__(
        self,
        config: HeadConfig,
        object_size: float,
        convnet_channels: Sequence[int],
        layer_count: int,
        hidden_size: int,
        class_count: int,
    ) -> None:
        super().__init__()
        self.config, self.hidden_size = config, hidden_size
        self.affinity_distances = _scale_distances(_AFFINITY_DISTANCES, object_size / COARSE_STRIDE)
        dilations = _scale_distances(_TRUNK_DILATIONS, object_size / COARSE_STRIDE)
        coarse, fine = config.coarse_channels, config.fine_channels
        detail_channels, fine_channels, *coarse_channels = convnet_channels

        self.input_norm = nn.BatchNorm2d(layer_count * hidden_size, affine=False)
        self.feature_projection = _build_projection(layer_count * hidden_size, coarse)
        if config.uses_affinity:
            self.affinity_projection = _build_projection(8 * len(_AFFINITY_DISTANCES) + 1, coarse)
        self.coarse_laterals = nn.ModuleList(
            _build_projection(channels, coarse) for channels in coarse_channels
        )
        self.trunk = nn.Sequential(
            *(_build_trunk_block(coarse, dilation) for dilation in dilations[: config.depth])
        )
        self.upsample = nn.Sequential(PointwiseConv(coarse, 4 * fine, 1), nn.PixelShuffle(2))
        self.fine_lateral = _build_projection(fine_channels, fine)
        hidden_convs = [build_conv_block(fine, fine) for _ in range(config.depth - 2)]
        self.fusion = nn.Sequential(
            Residual(*hidden_convs, build_conv_block(fine, fine, relu=False)), nn.ReLU()
        )
        self.classifier = nn.Sequential(
            build_conv_block(fine, fine, 1), OutputConv(fine, class_count, -4.5)
        )
        self.box_regressor = nn.Sequential(
            build_conv_block(fine, fine, config.regressor_kernel_size), OutputConv(fine, 4)
        )
        # A linear classifier per head on the last semantic layer learns from few examples.
        self.linear_classifier = OutputConv(hidden_size, 2 * class_count)
        self.coarse_box_regressor = OutputConv(coarse, 4)
        self.presence_classifier = OutputConv(hidden_size, class_count, -3.0)
        roi_fine_channels = config.roi_channels - config.detail_channels
        self.fine_projection = build_conv_block(fine, roi_fine_channels, 1)
        self.detail_projection = build_conv_block(detail_channels, config.detail_channels, 1)

    def forward(
        self, convnet_maps: Sequence[Tensor], features: Tensor
    ) -> tuple[Tensor, Tensor, FeatureMaps]:
        """Predict from the `convnet_maps` and the semantic `features` of the same images.

        `features` may have any number of rows and columns. Returns stride-8 maps of the class
        logits and of the log distances to a box's four edges, and the RoI head's input.
        """
        detail, fine, *coarse_maps = convnet_maps
        fine_shape, coarse_shape = fine.shape[2:], [side // 2 for side in fine.shape[2:]]
        features = self.input_norm(features)
        normalized = None
        if self.config.uses_affinity:
            normalized = affinity.normalize_features(features, self.hidden_size)
        features = functional.dropout2d(features, _FEATURE_DROPOUT, self.training)
        last_layer = features[:, -self.hidden_size :].contiguous(memory_format=torch.channels_last)
        presence_logits = self.presence_classifier(last_layer / 2)
        coarse = self.feature_projection(features)
        if normalized is not None:
            objectness = presence_logits.detach().amax(1, keepdim=True).sigmoid()
            affinity_maps = affinity.compute_neighbour_affinity(normalized, self.affinity_distances)
            coarse = coarse + self.affinity_projection(torch.cat([affinity_maps, objectness], 1))
        coarse = _resize_map(coarse, coarse_shape)
        for lateral, coarse_map in zip(self.coarse_laterals, coarse_maps, strict=True):
            coarse = coarse + _resize_map(lateral(coarse_map), coarse_shape)
        coarse = self.trunk(coarse)
        fine = self.fusion(self.upsample(coarse) + self.fine_lateral(fine))

        linear_logits, roi_linear_logits = (self.linear_classifier(last_layer) / 4).chunk(2, 1)
        logits = self.classifier(fine) + _resize_map(linear_logits, fine_shape)
        coarse_distances = _resize_map(self.coarse_box_regressor(coarse) / 2, fine_shape)
        distances = self.box_regressor(fine) + coarse_distances
        fine, detail = self.fine_projection(fine), self.detail_projection(detail)
        maps = FeatureMaps(coarse, fine, detail, roi_linear_logits, presence_logits, normalized)
        return logits, distances, maps


def _resize_map(feature_map: Tensor, shape: Sequence[int]) -> Tensor:
    return functional.interpolate(feature_map, shape, mode="bilinear")


class RoIHead(nn.Module):
    """Predicts class logits and mask logits for each proposal."""

    def __init__(self, config: HeadConfig, class_count: int) -> None:
        super().__init__()
        channels, embedding_size = config.roi_channels, config.embedding_size
        self.config, affinity_channels = (
            config,
            affinity.AFFINITY_LAYER_COUNT * config.uses_affinity,
        )
        # The other four channels are class presence, the image's extent, and x and y coordinates.
        self.roi_convs = nn.Sequential(
            build_conv_block(channels + affinity_channels + 4, channels),
            Residual(build_conv_block(channels, channels, dilation=2)),
            Residual(build_conv_block(channels, channels, dilation=3)),
        )
        self.roi_embedding = nn.Sequential(
            nn.Linear(_POOLED_ROI_SIZE**2 * channels + config.coarse_channels + 2, embedding_size),
            nn.LayerNorm(embedding_size),
            nn.ReLU(),
        )
        self.classifier = OutputConv(embedding_size, class_count, -2.5)
        self.profile_predictor = OutputConv(embedding_size, 4 * config.roi_size)
        self.context_projection = nn.Conv2d(embedding_size, channels, 1)
        self.mask_predictor = nn.Sequential(
            build_conv_block(channels, channels, 1), OutputConv(channels, 4), nn.PixelShuffle(2)
        )

    def forward(self, maps: FeatureMaps, boxes: Tensor, log_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Predict for normalized (image, box, 4) `boxes`, whose `log_sizes` are (image, box, 2).

        Returns (image × box, class) class logits and (image × box, m, m) mask logits, where m is
        twice the `roi_size`.
        """
        size, rois = self.config.roi_size, expand_boxes(boxes, ROI_SCALE)
        inner_boxes = expand_boxes(boxes, 0.85)
        coarse = roi_average_pool(inner_boxes, maps.coarse)[0].flatten(0, 1)
        linear_logits, presence_logits = roi_average_pool(
            inner_boxes, maps.class_logits, maps.presence_logits.detach()
        )
        fine, detail = roi_align(maps.fine, rois, size), roi_align(maps.detail, rois, size)
        if self.training:
            keep = torch.rand_like(coarse[:, :1]) >= self.config.roi_dropout
            fine, coarse = fine * keep[..., None, None], coarse * keep
        box_maps = _compute_box_maps(maps, boxes, presence_logits)
        box_maps = roi_align(box_maps, rois.reshape(-1, 1, 4), size)
        coordinates = make_unit_grid(size, boxes.device).permute(2, 0, 1) * 4 - 2
        coordinates = coordinates.expand(fine.shape[0], -1, -1, -1)
        features = torch.cat([fine, detail, box_maps, coordinates], 1)
        features = self.roi_convs(features.contiguous(memory_format=torch.channels_last))
        stride = (size - 2) // _POOLED_ROI_SIZE
        pooled = functional.avg_pool2d(features, size - (_POOLED_ROI_SIZE - 1) * stride, stride)
        summary = torch.cat([pooled.flatten(1), coarse, log_sizes.flatten(0, 1)], 1)
        embedding = self.roi_embedding(summary)[..., None, None]

        # The untrained mask is the proposal itself. A 1-D profile per axis moves entire edges.
        offsets = make_unit_grid(2 * size, boxes.device)[0, :, 0] - 0.5
        profiles = self.profile_predictor(embedding).reshape(-1, 2, 2 * size)
        x_profile, y_profile = (profiles + 8 - 16 * ROI_SCALE * offsets.abs()).unbind(1)
        rectangle = torch.minimum(x_profile[:, None, :], y_profile[:, :, None]).clamp(max=4)
        residual = self.mask_predictor(features + self.context_projection(embedding))[:, 0]
        logits = self.classifier(embedding).flatten(1) + linear_logits.flatten(0, 1).float()
        return logits, rectangle + 2 * residual


def _compute_box_maps(maps: FeatureMaps, boxes: Tensor, presence_logits: Tensor) -> Tensor:
    """Compute for each box any affinity maps, its class's presence map, and a map of ones.

    `presence_logits` is the (image, box, class) mean in each box. After `roi_align`, the ones mark
    the part of an RoI that is inside the image. Returns (image × box, map, rows, columns).
    """
    presence = (2 * presence_logits).softmax(2) @ maps.presence_logits.detach().sigmoid().flatten(2)
    box_maps = [torch.stack([presence, torch.ones_like(presence)], 2)]
    if maps.normalized_features is not None:
        box_maps.insert(0, affinity.compute_box_affinity(maps.normalized_features, boxes))
    return 4 * torch.cat(box_maps, 2).flatten(0, 1).unflatten(2, maps.presence_logits.shape[2:])
