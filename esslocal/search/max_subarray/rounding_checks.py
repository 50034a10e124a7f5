"""Resolution of the candidate rows that the int32 search cannot separate, on a dense map.

The float64 band sums decide all but near-exact ties without another pass over the map. The
remaining cases go to `exhaustive.search_edge_pairs`.
"""

import numpy as np

from esslocal.search.core.box_sets import EMPTY_BOX
from esslocal.search.core.simd import LANE_COUNT, Vector, load_vector, maximum, store_vector
from esslocal.search.max_subarray.envelopes import DenseEnvelopes
from esslocal.utils.jit import allocator, helper
from esslocal.utils.types import Array, Box

_MAX_FLOAT_PAIRS = 32
"""Up to this many (top, bottom) pairs, scoring in floats is faster than rereading the map."""


@allocator
def filter_edges(cells: Array, edges: Array, side: int) -> Array:
    """Remove in place the `edges` whose row has no positive weight, and return the rest.

    The first and last rows of the best box both have one. `side` is `TOP_SIDE` or `BOTTOM_SIDE`.
    """
    if len(edges) == 1:
        return edges
    count = 0
    for edge in edges:
        has_positive = False
        for column in range(cells.shape[1]):
            has_positive |= cells[edge - side, column] > 0
        edges[count] = edge
        count += has_positive
    return edges[:count]


@allocator
def find_unambiguous_box(envelopes: DenseEnvelopes, tops: Array, bottoms: Array) -> Box:
    """Return the best box with these edges if it leads by more than the rounding error.

    Otherwise, or if there are too many pairs of `tops` and `bottoms`, returns `EMPTY_BOX`.
    """
    height, width, band_sums = envelopes.height, envelopes.width, envelopes.band_sums
    if not 0 < len(tops) * len(bottoms) <= _MAX_FLOAT_PAIRS:
        return EMPTY_BOX
    absolute_sum, first, stop = 0.0, width, 0
    for column in range(width):
        absolute_sum += band_sums[0, -1, column] - band_sums[1, -1, column]
        # The first and last columns of the best box both have a positive weight.
        if band_sums[0, -1, column]:
            first, stop = min(first, column), column + 1
    box, best_sum, second_sum, column_sums = EMPTY_BOX, 0.0, 0.0, np.empty(width)
    for top in tops:
        for bottom in bottoms:
            if top >= bottom:
                continue
            for block in range(first, stop, LANE_COUNT):
                start = min(block, width - LANE_COUNT)
                difference = _sum_above_edge(envelopes, bottom, start) - _sum_above_edge(
                    envelopes, top, start
                )
                store_vector(column_sums, start, difference)
            pair_best, pair_second, left, right = _find_top_two_subarrays(column_sums, first, stop)
            second_sum = max(second_sum, pair_second, min(pair_best, best_sum))
            if pair_best > best_sum:
                best_sum, box = pair_best, (left, top, right, bottom)
    # The float64 summation error, plus that of the fixed-point weights that define the optimum.
    error = absolute_sum * (
        (height + width + 2 * LANE_COUNT) * 2.0**-50 + height * width * 2.0**-59
    )
    return box if best_sum - second_sum > error else EMPTY_BOX


@helper
def _sum_above_edge(envelopes: DenseEnvelopes, edge: int, start: int) -> Vector:
    """Return the column sums above row `edge`, for one vector of columns from `start`."""
    band, width = edge // LANE_COUNT, envelopes.width
    offset = band * width + start
    total = load_vector(envelopes.band_sums[0], offset) + load_vector(
        envelopes.band_sums[1], offset
    )
    for row in range(band * LANE_COUNT, edge):
        total = total + maximum(load_vector(envelopes.cells, row * width + start), envelopes.clamp)
    return total


@helper
def _find_top_two_subarrays(
    column_sums: Array, first: int, stop: int
) -> tuple[float, float, int, int]:
    """Return the largest and second-largest subarray sums, and the largest's (left, right)."""
    prefix = min_prefix = best_sum = second_sum = 0.0
    second_min_prefix, start, left, right = np.inf, first, 0, 0
    for column in range(first, stop):
        prefix += column_sums[np.uint64(column)]
        if prefix - min_prefix > best_sum:
            best_sum, second_sum, left, right = (
                prefix - min_prefix,
                max(best_sum, prefix - second_min_prefix),
                start,
                column + 1,
            )
        elif prefix - min_prefix > second_sum:
            second_sum = prefix - min_prefix
        if prefix < min_prefix:
            min_prefix, second_min_prefix, start = prefix, min_prefix, column + 1
        elif prefix < second_min_prefix:
            second_min_prefix = prefix
    return best_sum, second_sum, left, right
