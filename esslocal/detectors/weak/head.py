"""The per-patch head, which predicts a class and the box of the patch's object."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.detectors.weak.instances import PatchPredictions
from esslocal.utils.types import Array

_HIDDEN_SIZE = 192
_NEIGHBOUR_OFFSETS = [
    (row_sign * distance, column_sign * distance)
    for row_sign in (-1, 0, 1)
    for column_sign in (-1, 0, 1)
    if row_sign or column_sign
    for distance in (1, 2, 3, 4, 6, 8, 11, 15)
]
"""The (row, column) offsets of the patches whose similarity to a patch is an input."""
AFFINITY_COUNT = len(_NEIGHBOUR_OFFSETS)
_AFFINITY_SCALE = 3
"""Gives the cosine similarities about the variance of the features."""
_OUTSIDE_SIMILARITY = -0.5
"""The similarity to a position outside the image."""
_MAX_LOG_DISTANCE = 9


class PatchHead(nn.Module):
    """An MLP on each patch's feature and its cosine similarities to nearby patches."""

    def __init__(self, feature_length: int, class_count: int) -> None:
        super().__init__()
        self.feature_mean = nn.Buffer(torch.zeros(feature_length))
        self.mlp = nn.Sequential(
            nn.Linear(feature_length + AFFINITY_COUNT, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, class_count + 6),
        )

    def build_inputs(self, features: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        """Return the MLP input of the patches of (rows, columns, length) `features` at `indices`.

        Each row is the centred feature, followed by `AFFINITY_COUNT` scaled similarities.
        """
        rows, columns = features.shape[:2]
        patches = features.flatten(0, 1) - self.feature_mean
        # Subtracting half of the image's mean discounts what all its patches have in common.
        normalized = functional.normalize(patches - patches.mean(0) / 2, dim=1)
        positions = _list_patch_positions(features)[indices]
        x, y = (positions[:, None] + torch.tensor(_NEIGHBOUR_OFFSETS).flip(1)).unbind(2)
        is_inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
        neighbours = torch.where(is_inside, y * columns + x, 0)
        similarities = (normalized[indices] @ normalized.T).gather(1, neighbours)
        affinities = _AFFINITY_SCALE * torch.where(is_inside, similarities, _OUTSIDE_SIMILARITY)
        return torch.cat([patches[indices], affinities], 1)

    def run_mlp(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (n, classes + 1) logits, (n, 4) distances and (n,) box quality logits.

        The distances are from the patch's centre to the box's left, top, right and bottom edges.
        """
        outputs = self.mlp(inputs)
        distances = (outputs[:, 1:5] + 1).clamp(max=_MAX_LOG_DISTANCE).exp()
        return outputs[:, 5:], distances, outputs[:, 0]

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return the fields of `PatchPredictions` for (rows, columns, length) `features`."""
        logits, distances, quality_logits = self.run_mlp(self.build_inputs(features))
        centres = _list_patch_positions(features) + 0.5
        boxes = torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)
        outputs = logits.softmax(1), boxes, quality_logits.sigmoid()
        return tuple(output.unflatten(0, features.shape[:2]) for output in outputs)

    def predict_patches(self, features: Array) -> PatchPredictions:
        """Run `forward` on a NumPy array of any floating-point type."""
        with torch.inference_mode():
            outputs = self(torch.tensor(features, dtype=torch.float32))
        return PatchPredictions(*(output.numpy() for output in outputs))


def _list_patch_positions(features: Tensor) -> Tensor:
    """Return the integer (x, y) of each patch of (rows, columns, length) `features`, row by row."""
    y, x = torch.meshgrid(*map(torch.arange, features.shape[:2]), indexing="ij")
    return torch.stack([x.flatten(), y.flatten()], 1)
