"""Coordinate compression (§3.3): a matrix with one row per distinct y and one column per x."""

import numpy as np

from esslocal.search.core.simd import (
    LANE_COUNT,
    PREFETCH_DISTANCE,
    has_nonzero,
    load_vector,
    prefetch_element,
)
from esslocal.utils.jit import helper, kernel
from esslocal.utils.types import Array

_MIN_CELLS_PER_NONZERO = 32
"""With at least this many cells per nonzero cell, a map is faster to search as points."""
_SAMPLE_BLOCK_COUNT = 128
"""Vectors sampled to estimate sparsity. Their offsets are hashed, so they follow no column."""


@helper
def _is_sample_sparse(flat: Array) -> bool:
    nonzero_count, offset_count = 0, max(len(flat) - LANE_COUNT, 1)
    for block in range(_SAMPLE_BLOCK_COUNT):
        start = block**2 * 2654435761 % offset_count
        for index in range(start, min(start + LANE_COUNT, len(flat))):
            nonzero_count += flat[np.uint64(index)] != 0
        if nonzero_count * _MIN_CELLS_PER_NONZERO > _SAMPLE_BLOCK_COUNT * LANE_COUNT:
            return False
    return True


@kernel
def extract_sparse_points(cells: Array) -> tuple[Array, Array, Array]:
    """Return the x, y and score of each nonzero cell, or empty arrays if the map is not sparse."""
    flat, width = cells.ravel(), np.uint64(cells.shape[1])
    if not _is_sample_sparse(flat):
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    block_count = len(flat) // LANE_COUNT
    nonzero_blocks, kept_count = np.empty(block_count + 1, np.int64), 0
    for block in range(block_count):
        prefetch_element(flat, block * LANE_COUNT + PREFETCH_DISTANCE)
        nonzero_blocks[np.uint64(kept_count)] = block
        kept_count += has_nonzero(load_vector(flat, block * LANE_COUNT))
    if kept_count > block_count // 4:  # The sample underestimated the density.
        return nonzero_blocks[:0], nonzero_blocks[:0], np.empty(0)
    nonzero_blocks[kept_count] = block_count
    flat_indices, point_count = np.empty((kept_count + 1) * LANE_COUNT, np.int64), 0
    for block in nonzero_blocks[: kept_count + 1]:
        for index in range(block * LANE_COUNT, min(block * LANE_COUNT + LANE_COUNT, len(flat))):
            flat_indices[np.uint64(point_count)] = index
            point_count += flat[np.uint64(index)] != 0
    x = np.empty(point_count, np.int64)
    y = np.empty(point_count, np.int64)
    scores = np.empty(point_count)
    for point in range(point_count):
        cell = np.uint64(flat_indices[point])
        y[point], x[point], scores[point] = cell // width, cell % width, flat[cell]
    return x, y, scores


def compress_coordinates(values: Array) -> tuple[Array, Array]:
    """Return the sorted distinct `values`, and the index of each value among them."""
    distinct, ranks = compress_by_lookup(values)
    if len(distinct):
        return distinct, ranks
    distinct, ranks = np.unique(values, return_inverse=True)
    return distinct, ranks.astype(np.uint32)


@kernel
def compress_by_lookup(values: Array) -> tuple[Array, Array]:
    """Compress coordinates in linear time, with a lookup table over their range.

    If the range is too large for a table, the array of distinct values is empty.
    """
    min_value = max_value = values[0]
    for index in range(len(values)):
        min_value, max_value = min(min_value, values[index]), max(max_value, values[index])
    ranks = np.empty(len(values), np.uint32)
    if float(max_value) - float(min_value) > 16 * len(values) + 2**17:
        return np.empty(0, np.int64), ranks
    table = np.zeros(max_value - min_value + 1, np.uint32)
    distinct = np.empty(len(values) + 1, np.int64)
    for index in range(len(values)):
        table[np.uint64(values[index] - min_value)] = 1
    count = 0
    for offset in range(len(table)):
        is_present, table[offset], distinct[count] = table[offset], count, min_value + offset
        count += is_present
    for index in range(len(values)):
        ranks[index] = table[np.uint64(values[index] - min_value)]
    return distinct[:count], ranks
