"""Sparse encoding: the transformer sees only the patches that are near likely objects.

A transformer has no grid of its own: position embeddings say where its tokens are. So it can take
any subset of an image's patches, and its time follows their number instead of the image's area.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.backbones.dinov2 import VisionTransformer
from esslocal.backbones.layers import Residual, build_conv_block
from esslocal.detectors.neural.heads import OutputConv

_HIDDEN_CHANNELS = 32
_OBJECTNESS_THRESHOLD = 0.5
"""A patch is always encoded if it or a neighbour has at least this probability."""
_BACKGROUND_DIVISOR = 4
"""One in this many encoded patches, those of lowest priority, represent the background."""


class PatchSelector(nn.Sequential):
    """Maps stride-8 features to the (image, 1, rows, columns) logit that a patch has an object."""

    def __init__(self, in_channels: int) -> None:
        super().__init__(
            build_conv_block(in_channels, _HIDDEN_CHANNELS, stride=2),
            Residual(build_conv_block(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, dilation=2)),
            Residual(build_conv_block(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, dilation=3)),
            OutputConv(_HIDDEN_CHANNELS, 1, -2.0),
        )


def compute_priorities(objectness_logits: Tensor) -> Tensor:
    """Spread (image, 1, rows, columns) objectness to nearby patches, which give objects context.

    Returns (image, rows, columns). The small second term favours patches with several neighbours.
    """
    objectness = objectness_logits.sigmoid()
    neighbourhood_maximum = functional.max_pool2d(objectness, 3, 1, 1)
    return (neighbourhood_maximum + functional.avg_pool2d(objectness, 5, 1, 2) / 2)[:, 0]


def select_patches(priorities: Tensor, min_fraction: float) -> Tensor:
    """Return the (image, k) indices of the top (image, patch) `priorities`, in descending order.

    k is `min_fraction` of the patches, or more if an image has more that are near a likely object.
    """
    likely_counts = (priorities >= _OBJECTNESS_THRESHOLD).sum(1)
    min_count = (priorities.new_full((), priorities.shape[1]) * min_fraction).ceil().long()
    count = torch.maximum(likely_counts.max(), min_count).item()
    torch._check(count > 0)
    torch._check(count <= priorities.shape[1])
    return priorities.topk(count).indices


def encode_sparsely(transformer: VisionTransformer, images: Tensor, indices: Tensor) -> Tensor:
    """Call `transformer` on only those patches of `images` that `select_patches` has returned.

    The other patches get the mean feature of the selected background.
    """
    grid = transformer.embed_patches(images)
    tokens = grid.flatten(1, 2)
    patch_count, count = tokens.shape[1], indices.shape[1]
    selected = transformer.encode_tokens(_select_rows(tokens, indices))
    ranks = torch.arange(count, device=indices.device)
    weights = (_BACKGROUND_DIVISOR * (count - 1 - ranks) < count).to(selected.dtype)
    background = (weights / weights.sum())[None, None] @ selected
    rows = indices.new_full((indices.shape[0], patch_count), count)
    rows = rows.scatter(1, indices, ranks.expand_as(indices))
    features = _select_rows(torch.cat([selected, background], 1), rows)
    return features.unflatten(1, grid.shape[1:3]).permute(0, 3, 1, 2)


def _select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Copy whole rows, which ONNX Runtime does far faster than it gathers their elements."""
    offsets = values.shape[1] * torch.arange(values.shape[0], device=values.device)
    return functional.embedding(indices + offsets[:, None], values.flatten(0, 1))
