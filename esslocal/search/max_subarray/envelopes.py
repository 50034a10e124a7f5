"""Upper bounds on each column's contribution to a box, given an interval of top or bottom rows.

Let C(y, x) be the sum of column x above row y. The column contributes C(b + 1, x) − C(t, x) to a
box with rows t to b. An interval's *envelope* is an upper bound on its own term: on −C(t, ·) for
tops, and on C(b + 1, ·) for bottoms. It includes the interval's positive weights in the box and
excludes its negative ones.

The rows form an 8-ary tree. An interval at `level` has 8 ** level rows, and eight intervals form a
*group*, which is an interval of the next level. A *band* is eight rows. `DenseEnvelopes` and
`SparseEnvelopes` both provide:

- `fill_table(side, level, group, parent, table)`, which writes a group's envelopes as a table for
  `kadane_simd`. `parent` starts at the group's lane one level up, and is empty at the root.
- `positive_sums`, an upper bound on the positive weight above each band. It strictly increases
  across each band that has a positive weight.
- `segment_sums`, the weight above each row in each segment of columns, as flat (row, segment).
- `tighten_bounds()`, after which `fill_table` uses `segment_sums` and gives bands their tightest
  envelopes. On a dense map this costs a second pass.
- `error`, a strict upper bound on the tables' rounding error in the difference of two box scores.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from esslocal.search.core.fixed_point import MIN_FIXED_POINT, compute_clamp
from esslocal.search.core.simd import (
    BLOCK_SIZE,
    LANE_COUNT,
    PREFETCH_DISTANCE,
    Vector,
    load_vector,
    make_zero_vector,
    maximum,
    minimum,
    prefetch_element,
    store_vector,
    sum_lanes,
    transpose_block,
)
from esslocal.search.max_subarray.kadane_simd import accumulate_segments, get_segment_bits
from esslocal.search.max_subarray.matrices import DenseGrid, SparseGrid
from esslocal.utils.jit import allocator, helper, kernel, methods, summing_kernel
from esslocal.utils.types import Array

TOP_SIDE = 0
BOTTOM_SIDE = 1
_COLUMN_ROUNDING_ERROR = 2
"""The maximum int32 rounding error of one column of a dense map: one unit per side."""


@helper
def get_interval_range(level: int, interval: int, row_count: int) -> tuple[int, int]:
    """Return the rows [start, stop) of `interval` at `level`, clipped to `row_count`."""
    return min(interval << 3 * level, row_count), min((interval + 1) << 3 * level, row_count)


@helper
def count_bands(row_count: int) -> int:
    return (row_count + LANE_COUNT - 1) // LANE_COUNT


@helper
def _fill_segment_envelopes(
    segment_sums: Array, side: int, level: int, group: int, table: Array
) -> None:
    """Write each segment's envelope, treating it as one wide column so that noise cancels."""
    height, sign = len(segment_sums) // LANE_COUNT - 1, 1 if side == BOTTOM_SIDE else -1
    for lane in range(LANE_COUNT):
        first, stop = get_interval_range(level, group * LANE_COUNT + lane, height)
        envelope = load_vector(segment_sums, min(first + side, height) * LANE_COUNT) * sign
        for row in range(first + side + 1, stop + side):
            envelope = maximum(envelope, load_vector(segment_sums, row * LANE_COUNT) * sign)
        store_vector(table, len(table) - BLOCK_SIZE + lane * LANE_COUNT, envelope)
    transpose_block(table, len(table) - BLOCK_SIZE)


@methods
class DenseEnvelopes(NamedTuple):
    """The envelopes of a map with at least `LANE_COUNT` columns.

    After one pass over the map, only the bands that the search visits are read again.
    """

    height: int
    width: int
    error: int
    positive_sums: Array
    cells: Array
    clamp: Any
    factor: Any
    """Converts cell values to the unit of the tables."""
    band_sums: Array
    """(2, band, column): the positive and the negative weight above each band."""
    segment_sums: Array
    """The first element is nonzero until `tighten_bounds` fills the array."""

    def fill_table(self, side: int, level: int, group: int, parent: Array, table: Array) -> None:
        width, band_count = self.width, len(self.positive_sums) - 1
        start_sums, stop_sums = self.band_sums[side], self.band_sums[1 - side]
        sign, is_tight = 1 if side == BOTTOM_SIDE else -1, not self.segment_sums[0]
        factor = self.factor * sign
        for block in range(0, width, LANE_COUNT):
            start = min(block, width - LANE_COUNT)
            if is_tight and level == 1:
                for lane in range(LANE_COUNT):
                    envelope = self.compute_band_envelope(
                        side, min(group * LANE_COUNT + lane, band_count), start
                    )
                    store_vector(table, (start + lane) * LANE_COUNT, envelope * self.factor)
            elif level:
                for lane in range(LANE_COUNT):
                    first, stop = get_interval_range(
                        level - 1, group * LANE_COUNT + lane, band_count
                    )
                    total = load_vector(start_sums, first * width + start) + load_vector(
                        stop_sums, stop * width + start
                    )
                    store_vector(table, (start + lane) * LANE_COUNT, total * factor)
            else:
                total = load_vector(start_sums, group * width + start) + load_vector(
                    stop_sums, group * width + start
                )
                for lane in range(LANE_COUNT):
                    row = group * LANE_COUNT + lane - 1 + side
                    if group * LANE_COUNT <= row < self.height:
                        total = total + maximum(
                            load_vector(self.cells, row * width + start), self.clamp
                        )
                    store_vector(table, (start + lane) * LANE_COUNT, total * factor)
            transpose_block(table, start * LANE_COUNT)
        accumulate_segments(table, parent[:0])
        if level and is_tight:
            _fill_segment_envelopes(self.segment_sums, side, level, group, table)

    def compute_band_envelope(self, side: int, band: int, start: int) -> Vector:
        """Return a band's tightest envelope, the maximum over its rows, at columns from `start`."""
        first, stop = get_interval_range(1, band, self.height)
        sign = 1 if side == BOTTOM_SIDE else -1
        offset = band * self.width + start
        total = load_vector(self.band_sums[0], offset) + load_vector(self.band_sums[1], offset)
        if side == BOTTOM_SIDE and first < stop:
            total = total + maximum(load_vector(self.cells, first * self.width + start), self.clamp)
        envelope: Vector = total * sign
        for row in range(first + side, stop + side - 1):
            total = total + maximum(load_vector(self.cells, row * self.width + start), self.clamp)
            envelope = maximum(envelope, total * sign)
        return envelope

    def tighten_bounds(self) -> None:
        _sum_segments(self.cells, self.clamp, self.factor, self.segment_sums)


@summing_kernel
def _sum_segments(cells: Array, clamp: Any, factor: Any, segment_sums: Array) -> None:
    (height, width), segment_length = cells.shape, 1 << get_segment_bits(cells.shape[1])
    for segment in range(LANE_COUNT):
        segment_sums[segment], total = 0, 0 * factor
        for row in range(height):
            for column in range(
                segment * segment_length, min((segment + 1) * segment_length, width)
            ):
                weight = cells[row, np.uint64(column)]
                total += clamp if weight < clamp else weight
            segment_sums[(row + 1) * LANE_COUNT + segment] = total * factor


@helper
def _sum_bands(cells: Array, clamp: Any, band_sums: Array, band_positives: Array) -> None:
    """Fill `band_sums`, and each band's positive weight in `band_positives`, in one pass."""
    height, width = cells.shape
    positive, negative = band_sums[0], band_sums[1]
    for column in range(width):
        positive[0, column] = negative[0, column] = 0
    for band in range(len(band_positives)):
        band_positive, rows_left = make_zero_vector(band_sums), height - band * LANE_COUNT
        prefetch_offset = band * LANE_COUNT * width + max(LANE_COUNT * width, PREFETCH_DISTANCE)
        for block in range(0, width, LANE_COUNT):
            start = min(block, width - LANE_COUNT)
            total = positive_sum = make_zero_vector(band_sums)
            for row in range(LANE_COUNT):
                prefetch_element(cells, prefetch_offset + (block + row) * LANE_COUNT)
                if row < rows_left:
                    weights = maximum(
                        load_vector(cells, (band * LANE_COUNT + row) * width + start), clamp
                    )
                    total, positive_sum = total + weights, positive_sum + maximum(weights, 0)
            offset, band_positive = band * width + start, band_positive + positive_sum
            store_vector(positive, offset + width, load_vector(positive, offset) + positive_sum)
            store_vector(
                negative, offset + width, load_vector(negative, offset) + (total - positive_sum)
            )
        band_positives[band] = sum_lanes(band_positive)


@allocator
def build_dense_envelopes_int32(cells: Array) -> DenseEnvelopes:
    """Build int32 envelopes. Sums are accumulated as floats, so no scale is needed in advance.

    If the total positive weight is zero, extreme or NaN, `positive_sums` is all zero and the search
    finds no box.
    """
    (height, width), band_count = cells.shape, count_bands(len(cells))
    band_sums, band_positives = np.empty((2, band_count + 1, width)), np.empty(band_count)
    positive_sums = np.zeros(band_count + 1, np.int64)
    clamp = -math.inf
    segment_length = 1 << get_segment_bits(width)
    segment_sums = np.empty((height + 1) * LANE_COUNT, np.int32)
    segment_sums[0] = 1
    while True:
        _sum_bands(cells, clamp, band_sums, band_positives)
        positive_sum = min_segment_sum = 0.0
        for band in range(band_count):
            positive_sum += band_positives[band]
        if not 1e-280 < positive_sum < 1e280:
            return DenseEnvelopes(
                height, width, 0, positive_sums, cells, clamp, 0.0, band_sums, segment_sums
            )
        # The prefix sums of a scan are no lower than the negative weight of one segment.
        for first in range(0, width, segment_length):
            segment_sum = 0.0
            for column in range(first, min(first + segment_length, width)):
                segment_sum += band_sums[1, band_count, np.uint64(column)]
            min_segment_sum = min(min_segment_sum, segment_sum)
        if min_segment_sum >= 2 * height * segment_length * compute_clamp(positive_sum):
            break
        clamp = compute_clamp(positive_sum)
    error = 2 * _COLUMN_ROUNDING_ERROR * width + 2
    factor = 2e9 / max(positive_sum, -min_segment_sum)
    for band in range(band_count):
        positive_sums[band + 1] = positive_sums[band] + math.ceil(band_positives[band] * factor)
    return DenseEnvelopes(
        height, width, error, positive_sums, cells, clamp, factor, band_sums, segment_sums
    )


@kernel
def build_dense_envelopes_int64(grid: DenseGrid) -> DenseEnvelopes:
    """Build exact int64 envelopes, with tightened bounds."""
    height, width, band_count = grid.height, max(grid.width, LANE_COUNT), count_bands(grid.height)
    cells = np.zeros((height, width), np.int64)
    band_sums = np.empty((2, band_count + 1, width), np.int64)
    positive_sums = np.zeros(band_count + 1, np.int64)
    for row in range(height):
        grid.add_rows(row, row + 1, cells[row])
    _sum_bands(cells, MIN_FIXED_POINT, band_sums, positive_sums[1:])
    for band in range(band_count):
        positive_sums[band + 1] += positive_sums[band]
    segment_sums = np.empty((height + 1) * LANE_COUNT, np.int64)
    envelopes = DenseEnvelopes(
        height, width, 0, positive_sums, cells, MIN_FIXED_POINT, 1, band_sums, segment_sums
    )
    envelopes.tighten_bounds()
    return envelopes


@methods
class SparseEnvelopes(NamedTuple):
    """The envelopes of points: the parent's envelope, minus what a narrower interval decides."""

    height: int
    width: int
    error: int
    positive_sums: Array
    grid: SparseGrid
    weights: Array
    """The grid's weights in the unit of the tables."""
    segment_sums: Array
    membership: Array
    """(side, is single row, 7 + interval index − the point's interval index).

    1 if all boxes with an edge in the interval reach the point, −1 if none does, and 0 otherwise.
    """

    def fill_table(self, side: int, level: int, group: int, parent: Array, table: Array) -> None:
        _, _, row_starts, rows, columns, _ = self.grid
        top, bottom = get_interval_range(level + 1, group, self.height)
        sign = 1 if side == BOTTOM_SIDE else -1
        membership = self.membership[side, int(level == 0)]
        for index in range(len(table)):
            table[index] = 0
        for point in range(row_starts[top], row_starts[bottom]):
            weight = make_zero_vector(table) + self.weights[point]
            start = columns[point] * LANE_COUNT
            lane = (rows[point] >> 3 * level) % LANE_COUNT
            delta = minimum(weight * load_vector(membership, LANE_COUNT - 1 - lane), 0)
            if not len(parent):
                delta = delta + maximum(weight * sign, 0)
            store_vector(table, start, load_vector(table, start) + delta)
        accumulate_segments(table, parent)
        _fill_segment_envelopes(self.segment_sums, side, level, group, table)

    def tighten_bounds(self) -> None:
        """Do nothing: the segment envelopes of points are tight from the start."""


@kernel
def build_sparse_envelopes(grid: SparseGrid, dtype: Any) -> SparseEnvelopes:
    """Build exact envelopes if `dtype` is int64, or from each weight's upper 32 bits if int32."""
    height, width, row_starts, rows, columns, exact_weights = grid
    shift, segment_bits = 64 - np.iinfo(dtype).bits, get_segment_bits(width)
    weights = np.empty(len(exact_weights), dtype)
    positive_sums = np.zeros(count_bands(height) + 1, np.int64)
    segment_sums = np.zeros((height + 1) * LANE_COUNT, dtype)
    membership = np.empty((2, 2, 2 * LANE_COUNT), dtype)
    for band in range(count_bands(height)):
        (first, stop), positive_sum = get_interval_range(1, band, height), 0
        for point in range(row_starts[first], row_starts[stop]):
            weights[point] = weight = exact_weights[point] >> shift
            segment_sums[
                np.uint64((rows[point] + 1) * LANE_COUNT + (columns[point] >> segment_bits))
            ] += weight
            positive_sum += max(exact_weights[point], 0)
        positive_sums[band + 1] = positive_sums[band] - (-positive_sum >> shift)
    for start in range(0, height * LANE_COUNT, LANE_COUNT):
        store_vector(
            segment_sums,
            start + LANE_COUNT,
            load_vector(segment_sums, start) + load_vector(segment_sums, start + LANE_COUNT),
        )
    for is_single_row in range(2):
        for index in range(2 * LANE_COUNT):
            distance = index - (LANE_COUNT - 1)
            membership[BOTTOM_SIDE, is_single_row, index] = (
                np.sign(distance) if distance else is_single_row
            )
            membership[TOP_SIDE, is_single_row, index] = (
                -np.sign(distance) if distance else is_single_row
            )
    error = len(exact_weights) + 1 if shift else 0
    return SparseEnvelopes(
        height, width, error, positive_sums, grid, weights, segment_sums, membership
    )


Envelopes = DenseEnvelopes | SparseEnvelopes
