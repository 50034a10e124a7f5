"""Kadane's maximum subarray scan along the columns, for eight row intervals at once.

A *table* holds one vector per column, with one lane per row interval, followed by one vector per
*segment* of consecutive columns. A column's entry is the prefix sum from the start of its segment.
A segment's entry is its contribution to a box that spans all of it. If a segment is known to
contain neither the left nor the right edge of the best box, a scan reads only that entry.
"""

import numpy as np

from esslocal.search.core.simd import (
    BLOCK_SIZE,
    LANE_COUNT,
    Vector,
    load_vector,
    make_zero_vector,
    maximum,
    minimum,
    store_vector,
)
from esslocal.utils.jit import helper
from esslocal.utils.types import Array


@helper
def get_table_length(width: int) -> int:
    """Return the element count of a table for `width` columns."""
    return width * LANE_COUNT + BLOCK_SIZE


@helper
def get_segment_bits(width: int) -> int:
    """Return log₂ of the columns per segment. Below 64, joining segments outweighs the saving."""
    bits = 6
    while LANE_COUNT << bits < width:
        bits += 1
    return bits


@helper
def accumulate_segments(table: Array, base: Array) -> None:
    """Convert the columns of `table` to prefix sums per segment, and store the segment totals.

    Unless `base` is empty, its first lane is added to each column's prefix sums.
    """
    columns_end = len(table) - BLOCK_SIZE
    segment_length = LANE_COUNT << get_segment_bits(columns_end // LANE_COUNT)
    for segment in range(LANE_COUNT):
        prefix = make_zero_vector(table)
        for start in range(
            segment * segment_length, min((segment + 1) * segment_length, columns_end), LANE_COUNT
        ):
            prefix = prefix + load_vector(table, start)
            store_vector(table, start, prefix + base[np.uint64(start)] if len(base) else prefix)
        store_vector(table, columns_end + segment * LANE_COUNT, prefix)


@helper
def find_max_subarrays(
    table: Array, other: Array, parent_bounds: Array, lower_bound: int
) -> Vector:
    """Return the maximum subarray sum of each lane of `table` plus the first lane of `other`.

    `parent_bounds` starts at one lane of the segment bounds that `bound_max_subarrays` computed for
    an enclosing pair of intervals. Segments whose bound is below `lower_bound` are skipped.
    """
    columns_end = len(table) - BLOCK_SIZE
    segment_length, offset = LANE_COUNT << get_segment_bits(columns_end // LANE_COUNT), 0
    current_sum = max_sum = make_zero_vector(table)
    for first in range(0, columns_end, segment_length):
        min_prefix = make_zero_vector(table) - current_sum
        if parent_bounds[offset] >= lower_bound:
            for start in range(first, min(first + segment_length, columns_end), LANE_COUNT):
                prefix = load_vector(table, start) + other[np.uint64(start)]
                min_prefix = minimum(min_prefix, prefix)
                max_sum = maximum(max_sum, prefix - min_prefix)
        current_sum = maximum(
            load_vector(table, columns_end + offset) + other[columns_end + offset] - min_prefix,
            0,
        )
        offset = offset + LANE_COUNT
    return max_sum


@helper
def bound_max_subarrays(
    table: Array, other: Array, parent_bounds: Array, lower_bound: int, segment_bounds: Array
) -> Vector:
    """Scan like `find_max_subarrays`, where a segment's entry may be below its columns' sum.

    `segment_bounds` is (4, `BLOCK_SIZE`). Row 0 receives, by segment and lane, the maximum sum of a
    subarray that starts or ends in the segment. The other rows are scratch.
    """
    columns_end = len(table) - BLOCK_SIZE
    segment_length, offset = LANE_COUNT << get_segment_bits(columns_end // LANE_COUNT), 0
    subarray_maxima = segment_bounds[0]
    prefix_maxima = segment_bounds[1]
    suffix_maxima = segment_bounds[2]
    segment_sums = segment_bounds[3]
    current_sum = max_sum = make_zero_vector(table)
    for first in range(0, columns_end, segment_length):
        prefix = min_prefix = max_prefix = segment_max = make_zero_vector(table)
        if parent_bounds[offset] >= lower_bound:
            for start in range(first, min(first + segment_length, columns_end), LANE_COUNT):
                prefix = load_vector(table, start) + other[np.uint64(start)]
                min_prefix, max_prefix = minimum(min_prefix, prefix), maximum(max_prefix, prefix)
                segment_max = maximum(segment_max, prefix - min_prefix)
            segment_max = maximum(segment_max, current_sum + max_prefix)
        max_suffix = prefix - min_prefix
        segment_sum = load_vector(table, columns_end + offset) + other[columns_end + offset]
        store_vector(subarray_maxima, offset, segment_max)
        store_vector(prefix_maxima, offset, max_prefix)
        store_vector(suffix_maxima, offset, max_suffix)
        store_vector(segment_sums, offset, segment_sum)
        max_sum = maximum(max_sum, segment_max)
        current_sum = maximum(current_sum + segment_sum, max_suffix)
        offset = offset + LANE_COUNT
    current_sum = make_zero_vector(table)
    while offset:
        offset -= LANE_COUNT
        store_vector(
            subarray_maxima,
            offset,
            maximum(
                load_vector(subarray_maxima, offset),
                load_vector(suffix_maxima, offset) + current_sum,
            ),
        )
        current_sum = maximum(
            current_sum + load_vector(segment_sums, offset), load_vector(prefix_maxima, offset)
        )
    return max_sum
