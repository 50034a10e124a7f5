"""The report's Algorithm 1: Kadane's algorithm on the column sums between every pair of rows.

It takes O(rows² · columns) time for any weights, and O(columns) memory besides the grid.
"""

import numpy as np

from esslocal.search.core.box_sets import EMPTY_BOX
from esslocal.search.max_subarray.matrices import Grid
from esslocal.utils.jit import helper, kernel
from esslocal.utils.types import Array, Box

_TOPS_PER_PASS = 32
"""Top edges scanned in parallel, which lets the compiler vectorize Kadane's serial recurrence."""
_MAX_UNPRUNED_PAIRS = 8
"""Up to this many (top, bottom) pairs, full scans are faster than pruning columns first."""
_CELLS_PER_CALL = 2**27
"""The number of cells scanned between returns to Python."""


def search_exhaustively(grid: Grid) -> Box:
    """Return the best box of `grid`, or `EMPTY_BOX` if none scores above zero."""
    best = np.zeros(3, np.int64)
    tops_per_call = (
        max(1, _CELLS_PER_CALL // (grid.height * grid.width * _TOPS_PER_PASS)) * _TOPS_PER_PASS
    )
    for first in range(0, grid.height, tops_per_call):
        _scan_tops(grid, first, min(first + tops_per_call, grid.height), best)
    return search_edge_pairs(grid, best[1:2], best[2:], False)


@kernel
def _scan_tops(grid: Grid, start: int, stop: int, best: Array) -> None:
    """Update `best`, (score, top, bottom), with the boxes whose top is in [`start`, `stop`)."""
    current_sums, max_sums = np.empty(_TOPS_PER_PASS, np.int64), np.empty(_TOPS_PER_PASS, np.int64)
    column_sums = np.empty(grid.width, np.int64)
    top_sums = np.zeros((grid.width, _TOPS_PER_PASS), np.int64)
    for first in range(start, stop, _TOPS_PER_PASS):
        column_sums[:] = 0
        for bottom in range(first + 1, grid.height + 1):
            lane_count = min(_TOPS_PER_PASS, bottom - first)
            if bottom - first <= _TOPS_PER_PASS:
                for column in range(grid.width):
                    top_sums[column, lane_count - 1] = column_sums[column]
            grid.add_rows(bottom - 1, bottom, column_sums)
            current_sums[:], max_sums[:] = 0, 0
            for column in range(grid.width):
                total = column_sums[column]
                for lane in range(len(current_sums)):
                    current_sum = max(current_sums[lane] + total - top_sums[column, lane], 0)
                    current_sums[lane], max_sums[lane] = (
                        current_sum,
                        max(max_sums[lane], current_sum),
                    )
            for lane in range(lane_count):
                if (max_sums[lane], -bottom, first + lane) > (best[0], -best[2], best[1]):
                    best[0], best[1], best[2] = max_sums[lane], first + lane, bottom


@kernel
def search_edge_pairs(grid: Grid, tops: Array, bottoms: Array, is_transposed: bool) -> Box:
    """Return the best box with a top in `tops` and a bottom in `bottoms`, both ascending.

    `tops[0]` must be the smallest of all these edges, and `bottoms[-1]` the largest. The result is
    `EMPTY_BOX` if no box scores above zero. Ties are broken as in `BoxSet.can_win_tie`, on the
    transposed grid if `is_transposed`.
    """
    top_sums = np.empty((len(tops), grid.width), np.int64)
    bottom_sums = np.empty((len(bottoms), grid.width), np.int64)
    column_sums, edge, top_index, bottom_index = np.zeros(grid.width, np.int64), tops[0], 0, 0
    while bottom_index < len(bottoms):
        if top_index < len(tops) and tops[top_index] <= bottoms[bottom_index]:
            stop, out, top_index = tops[top_index], top_sums[top_index], top_index + 1
        else:
            stop = bottoms[bottom_index]
            out = bottom_sums[bottom_index]
            bottom_index = bottom_index + 1
        grid.add_rows(edge, stop, column_sums)
        edge = stop
        for column in range(grid.width):
            out[column] = column_sums[column]
    first, stop = 0, grid.width
    if len(tops) * len(bottoms) > _MAX_UNPRUNED_PAIRS:
        first, stop = _prune_columns(top_sums, bottom_sums, column_sums)
    best_key, box = (0, 1, 0, 0, 0), EMPTY_BOX
    for top_index, top in enumerate(tops):
        for bottom_index, bottom in enumerate(bottoms):
            max_sum, left, right = _find_max_subarray(
                top_sums[top_index], bottom_sums[bottom_index], first, stop
            )
            sort_key = (
                (max_sum, -right, left, -bottom, top)
                if is_transposed
                else (max_sum, -bottom, top, -right, left)
            )
            if top < bottom and sort_key > best_key:
                best_key, box = sort_key, (left, top, right, bottom)
    return box


@helper
def _find_max_subarray(
    top_sums: Array, bottom_sums: Array, first: int, stop: int
) -> tuple[int, int, int]:
    """Return (sum, left, right) of the maximum subarray of `bottom_sums` − `top_sums`.

    This is Kadane's algorithm on the columns [`first`, `stop`). Ties go to the subarray that ends
    first, and then to the shortest.
    """
    current_sum = max_sum = start = left = right = 0
    for column in range(first, stop):
        if current_sum <= 0:
            current_sum, start = 0, column
        current_sum += bottom_sums[np.uint64(column)] - top_sums[np.uint64(column)]
        if current_sum > max_sum:
            max_sum, left, right = current_sum, start, column + 1
    return max_sum, left, right


@helper
def _prune_columns(top_sums: Array, bottom_sums: Array, column_bounds: Array) -> tuple[int, int]:
    """Return the columns [first, stop) outside which no box can match the outermost edge pair.

    `column_bounds` is scratch, and receives each column's upper bound over all pairs.
    """
    width = len(column_bounds)
    for column in range(width):
        low, high = top_sums[0, column], bottom_sums[0, column]
        for top_index in range(len(top_sums)):
            low = min(low, top_sums[top_index, column])
        for bottom_index in range(len(bottom_sums)):
            high = max(high, bottom_sums[bottom_index, column])
        column_bounds[column] = high - low
    lower_bound = _find_max_subarray(top_sums[0], bottom_sums[-1], 0, width)[0]
    forward_sum = backward_sum = first = stop = 0
    for column in range(width):
        forward_sum = max(forward_sum, 0) + column_bounds[column]
        backward_sum = max(backward_sum, 0) + column_bounds[width - 1 - column]
        stop = column + 1 if forward_sum >= lower_bound else stop
        first = width - 1 - column if backward_sum >= lower_bound else first
    return first, stop
