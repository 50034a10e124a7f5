"""Fixed-point integral images (summed-area tables) of score maps."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from esslocal.search.core.fixed_point import (
    MAX_WEIGHT_SUM,
    FixedPointScale,
    choose_scale,
    sum_by_sign,
)
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, kernel, methods
from esslocal.utils.types import Array, Box, Size

MAX_CELLS = 2**27
"""The limit on the total cell count of one search's integral images, at 24 bytes per cell."""


def check_cell_count(cell_count: int) -> None:
    """Raise `InputError` if `cell_count` exceeds `MAX_CELLS`."""
    if cell_count > MAX_CELLS:
        raise InputError(
            f"this search needs integral images of {cell_count:,} cells, and the limit is "
            f"{MAX_CELLS:,}; scale the coordinates down, or search a plain sum with method 'rows'"
        )


@helper
def sum_box(integral: Array, box: Box) -> int:
    """Return the sum inside `box` from an integral image, or zero if its edges are inverted."""
    left, top = np.uint64(box[0]), np.uint64(box[1])
    right, bottom = np.uint64(max(box[0], box[2])), np.uint64(max(box[1], box[3]))
    return int(
        integral[bottom, right]
        - integral[top, right]
        - integral[bottom, left]
        + integral[top, left]
    )


@methods
class IntegralImages(NamedTuple):
    """The integral images of several score layers, each with its own fixed-point unit."""

    signed: Array
    """(layer, height + 1, width + 1): of all weights."""
    transposed: Array
    """(layer, width + 1, height + 1): `signed` transposed, for contiguous scans along y."""
    positive: Array
    """(layer, height + 1, width + 1): of the positive weights."""
    units: Array
    """(layer,): the score that the integer 1 represents."""

    def to_score(self, layer: int, value: int) -> float:
        """Convert a fixed-point `value` to a float. Zero is zero even if the unit is inf."""
        return float(value * self.units[layer]) if value else 0.0


def build_integral_images(
    maps: Iterable[Array], map_count: int, size: Size
) -> tuple[IntegralImages, list[range]]:
    """Build the integral images of `map_count` score maps of `size` (width, height).

    Also returns, for each map, the indices of the layers that add up to it. `maps` is consumed
    lazily, so that only one map needs to be in memory.
    """
    (width, height), units = size, list[float]()
    check_cell_count(map_count * height * width)
    stack, layers_by_map = np.empty((3, map_count, (height + 1) * (width + 1)), np.int64), []
    for scores in maps:
        first_layer = len(units)
        for layer, scale, unit in split_layers(scores):
            if len(units) == stack.shape[1]:
                check_cell_count((len(units) + 1) * height * width)
                stack = np.concatenate([stack, stack[:, :1]], axis=1)
            signed, transposed, positive = stack[:, len(units)].reshape(3, height + 1, -1)
            _fill_integral_images(layer, scale, signed, transposed.reshape(width + 1, -1), positive)
            units.append(unit)
        layers_by_map.append(range(first_layer, len(units)))
    signed, transposed, positive = stack.reshape(3, len(units), height + 1, -1)
    transposed = transposed.reshape(len(units), width + 1, -1)
    return IntegralImages(signed, transposed, positive, np.array(units)), layers_by_map


def split_layers(scores: Array) -> Iterator[tuple[Array, FixedPointScale, float]]:
    """Split `scores` into additive layers, so that mask values do not cost the rest precision.

    Yields (layer, scale, unit). The layer of forbidden cells has an infinite unit. A plain sum
    clamps masks instead, but here another term may outweigh any clamp, so they keep their value.
    """
    positive_sum, negative_sum = sum_by_sign(scores.ravel(), -math.inf)
    if negative_sum < -MAX_WEIGHT_SUM:
        forbidden = scores < -MAX_WEIGHT_SUM / scores.size
        yield np.where(forbidden, -1.0, 0.0), FixedPointScale(-1.0, 1.0), math.inf
        yield from split_layers(np.where(forbidden, 0.0, scores))
        return
    reference = positive_sum or -scores.max(where=scores < 0, initial=negative_sum)
    if (
        negative_sum < -(2**20) * reference
        and (is_mask := scores < -(2**10) * reference).any()
        and not is_mask.all()
    ):
        yield np.where(is_mask, scores, 0.0), (scale := choose_scale(-negative_sum)), scale.unit
        yield from split_layers(np.where(is_mask, 0.0, scores))
    else:
        yield scores, (scale := choose_scale(positive_sum - negative_sum)), scale.unit


@kernel
def _fill_integral_images(
    scores: Array, scale: FixedPointScale, signed: Array, transposed: Array, positive: Array
) -> None:
    height, width = scores.shape
    signed[0], positive[0], signed[:, 0], positive[:, 0] = 0, 0, 0, 0
    weights = np.empty(width, np.int64)
    for row in range(height):
        for column in range(width):
            weights[column] = scale.quantize_weight(scores[row, column])
        row_sum = positive_row_sum = 0
        for column in range(width):
            row_sum = row_sum + weights[column]
            positive_row_sum = positive_row_sum + max(weights[column], 0)
            signed[row + 1, column + 1] = signed[row, column + 1] + row_sum
            positive[row + 1, column + 1] = positive[row, column + 1] + positive_row_sum
    for block_start in range(0, height + 1, 16):
        for column in range(width + 1):
            for row in range(np.uint64(block_start), np.uint64(min(block_start + 16, height + 1))):
                transposed[column, row] = signed[row, column]
