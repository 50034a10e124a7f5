"""A log-normal prior on box size and aspect ratio, fitted to a query's examples."""

from collections.abc import Sequence

import numpy as np

from esslocal.retrieval.contrast_search import SizeWeights
from esslocal.utils.types import Array

_BLUR_PATCHES = 1.3
"""The blur of an object on a score map. It adds to the object's sides in quadrature."""
_TARGET_BOX_CELLS = 6
"""The search cells per side of an example. More cells are more precise, and slower."""
_MAX_CELLS_PER_PATCH = 4
_LOG_SIZE_STD = 1.35
"""The standard deviation of the log size, for an example with a side of 8 patches."""
_LOG_SIZE_STD_EXPONENT = 0.4
"""That standard deviation grows with this power of the example's side."""
_LOG_ASPECT_STD = 0.9
_SIZE_BONUS_EXPONENT = 0.6
"""A box's weight grows with this power of its size, as a mean over more patches is less noisy."""
_MIN_SIZE_WEIGHT = 0.3
"""Sizes with no higher weight are not searched."""
_EQUAL_WEIGHT_PATCHES = 1.5
"""The box side at which the measured sides have the same weight as the examples'."""


class SizePrior:
    """Weights for box sizes, relative to the size of their image.

    Parameters
    ----------
    relative_sides
        Each example's (width, height), over the square root of its image's area.
    """

    def __init__(self, relative_sides: Sequence[Array]) -> None:
        log_sides = np.log(relative_sides)
        self._mean_sides = np.exp(log_sides.mean(0))
        self._size_variance = log_sides.mean(1).var()
        self._aspect_variance = np.diff(log_sides).var()
        self._weights_by_shape: dict[tuple[int, ...], SizeWeights] = {}

    def get_size_weights(self, grid_shape: tuple[int, ...]) -> SizeWeights:
        """Return the cached weight of each box size on a (rows, columns) score map."""
        if grid_shape not in self._weights_by_shape:
            self._weights_by_shape[grid_shape] = self._compute_size_weights(grid_shape)
        return self._weights_by_shape[grid_shape]

    def deblur_box(self, box: Array, grid_shape: tuple[int, ...]) -> Array:
        """Estimate the box of the object that appears as `box` on a score map, in patches."""
        centre, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        sides = np.sqrt(np.maximum(sides**2 - _BLUR_PATCHES**2, (0.4 * sides) ** 2))
        weight = sides.prod() / (sides.prod() + _EQUAL_WEIGHT_PATCHES**2)
        sides = sides**weight * self._get_mean_sides(grid_shape) ** (1 - weight)
        return np.hstack([centre - sides / 2, centre + sides / 2])

    def _get_mean_sides(self, grid_shape: tuple[int, ...]) -> Array:
        """Return the geometric mean of the examples' (width, height), in patches."""
        return np.asarray(self._mean_sides * np.sqrt(grid_shape[0] * grid_shape[1]))

    def _compute_size_weights(self, grid_shape: tuple[int, ...]) -> SizeWeights:
        expected_sides = np.hypot(self._get_mean_sides(grid_shape), _BLUR_PATCHES)
        side = np.sqrt(expected_sides.prod())
        cells = min(int(np.ceil(_TARGET_BOX_CELLS / side)), _MAX_CELLS_PER_PATCH)
        heights, widths = np.indices((grid_shape[0] * cells, grid_shape[1] * cells), sparse=True)
        log_widths = np.log((widths + 1) / cells / expected_sides[0])
        log_heights = np.log((heights + 1) / cells / expected_sides[1])
        log_size, log_aspect = (log_widths + log_heights) / 2, log_widths - log_heights
        size_std = _LOG_SIZE_STD * (side / 8) ** _LOG_SIZE_STD_EXPONENT
        costs = (
            log_size**2 / (2 * size_std**2 + 2 * self._size_variance)
            + log_aspect**2 / (2 * _LOG_ASPECT_STD**2 + 2 * self._aspect_variance)
            - log_size * _SIZE_BONUS_EXPONENT * side**2 / (side**2 + 1)
        )
        weights = np.exp(costs.min() - costs)
        return SizeWeights(np.where(weights > _MIN_SIZE_WEIGHT, weights, 0), cells)
