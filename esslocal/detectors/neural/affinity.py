"""Affinity maps: cosine similarities between backbone features, which show an object's extent.

A head that regresses extents from the features alone memorizes a small training set. Similarities
have the same meaning for every class and image, so what is learned from them generalizes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from esslocal.detectors.neural.tensor_ops import compute_cell_coverage, expand_boxes

AFFINITY_LAYER_COUNT = 3
"""The number of the backbone's last outputs that are compared. The first is mostly colour."""
_PADDING_SIMILARITY = -0.2
"""The similarity to a position outside the image."""
_BOX_CENTRE_SCALE = 0.6
"""The fraction of a box's sides that represents its object. Larger values include background."""


def normalize_features(features: Tensor, hidden_size: int) -> Tensor:
    """Split the backbone's (image, channel, rows, columns) output by layer and L2-normalize it.

    Returns (image, `AFFINITY_LAYER_COUNT`, rows, columns, hidden_size), without gradients.
    """
    layers = features.detach()[:, -AFFINITY_LAYER_COUNT * hidden_size :].permute(0, 2, 3, 1)
    layers = layers.unflatten(3, (AFFINITY_LAYER_COUNT, -1))
    return functional.normalize(layers, dim=-1).permute(0, 3, 1, 2, 4).contiguous()


def compute_neighbour_affinity(normalized_features: Tensor, distances: Sequence[int]) -> Tensor:
    """Compare each patch with those at `distances` to its right and left, and below and above it.

    The last two layers are used, so the result is (image, 8 × len(distances), rows, columns).
    """
    horizontal, vertical = (
        _compute_row_affinity(features[:, -2:], distances)
        for features in (normalized_features, normalized_features.transpose(2, 3))
    )
    return torch.cat([horizontal, vertical.transpose(2, 3)], 1)


def _compute_row_affinity(features: Tensor, distances: Sequence[int]) -> Tensor:
    padding, device = max(distances), features.device
    similarities = features @ features.transpose(3, 4)
    similarities = functional.pad(similarities, [padding] * 2, value=_PADDING_SIMILARITY)
    offsets = torch.tensor([*distances, *(-distance for distance in distances)], device=device)
    indices = torch.arange(features.shape[3], device=device)[:, None] + padding + offsets
    affinities = similarities.gather(4, indices.expand(*similarities.shape[:3], -1, -1))
    return affinities.permute(0, 1, 4, 2, 3).flatten(1, 2)


def compute_box_affinity(normalized_features: Tensor, boxes: Tensor) -> Tensor:
    """Compare each patch with the mean feature at the centre of each box.

    `boxes` is (image, box, 4), normalized. Returns (image, box, `AFFINITY_LAYER_COUNT`, patch).
    """
    centre_boxes = expand_boxes(boxes, _BOX_CENTRE_SCALE)
    coverage = compute_cell_coverage(centre_boxes, *normalized_features.shape[2:4])
    patch_features = normalized_features.flatten(2, 3)
    box_features = functional.normalize(coverage[:, None] @ patch_features, dim=-1)
    return (box_features @ patch_features.transpose(2, 3)).transpose(1, 2)
