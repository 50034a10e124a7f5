"""Branch and bound over the top and bottom rows only; Kadane's algorithm finds left and right.

Given an interval of tops and one of bottoms, a column contributes at most the sum of their
envelopes, so the maximum subarray of these sums bounds every box. Both intervals split into eight,
and one SIMD scan bounds eight of the 64 child pairs. The search is depth-first, and visits the
child with the highest bound first.
"""

from typing import Any, NamedTuple

import numpy as np

from esslocal.search.core.box_sets import EMPTY_BOX
from esslocal.search.core.simd import (
    BLOCK_SIZE,
    LANE_COUNT,
    allocate_aligned,
    load_vector,
    make_zero_vector,
    maximum,
    store_vector,
)
from esslocal.search.max_subarray.envelopes import (
    BOTTOM_SIDE,
    TOP_SIDE,
    Envelopes,
    build_dense_envelopes_int64,
    build_sparse_envelopes,
    count_bands,
    get_interval_range,
)
from esslocal.search.max_subarray.exhaustive import search_edge_pairs, search_exhaustively
from esslocal.search.max_subarray.kadane_simd import (
    bound_max_subarrays,
    find_max_subarrays,
    get_table_length,
)
from esslocal.search.max_subarray.matrices import DenseGrid, Grid
from esslocal.utils.jit import allocator, helper, kernel
from esslocal.utils.types import Array, Box

_CLOSED_BOUND = -(2**31)
"""The bound of a child pair that has been visited or pruned."""
_MAX_CACHED_WIDTH = 2**13
"""Below this width, eight tables are cached per side and level. Wider grids cache one."""
_COLUMNS_PER_CALL = 2**23
"""The number of splits times the grid width between returns to Python."""
_SCAN_CELLS_PER_WEIGHT = 128
"""The int64 search's cost per weight, in cells read by Algorithm 1 (height² · width in all)."""
_SETUP_COST_WEIGHTS = 2**14
"""The int64 search's fixed cost, as a number of weights."""
_MAX_AMBIGUOUS_PAIRS = 512
"""The maximum number of row pairs to rescore exactly. With more, the int64 search is faster."""


class SearchState(NamedTuple):
    """The position of the search: it is visiting the children, at `level`, of (top, bottom)."""

    level: int
    top: int
    bottom: int
    best: tuple[int, int, int]
    """(score, −bottom row, top row) of the best box so far. The tuple order breaks ties."""


class Workspace(NamedTuple):
    """The buffers of one search."""

    envelopes: Envelopes
    tables: Array
    """One row per level, side and slot: a cache of the most recently used groups' envelopes."""
    cache_tags: Array
    """(level, side, slot): 1 + the index of the cached group, or 0 for an empty slot."""
    child_bounds: Array
    """(level, 8 · bottom + top): the children's bounds for each pair on the current path."""
    segment_bounds: Array
    """(level, scan, 4, 64): from `bound_max_subarrays`, for each bottom and for the pre-scan."""
    row_bounds: Array
    """(side, row): an upper bound on the visited boxes that have this top or bottom row."""


@allocator
def _initialize_search(envelopes: Envelopes, dtype: Any) -> tuple[Workspace, SearchState]:
    level_count, slot_count = 1, LANE_COUNT if envelopes.width < _MAX_CACHED_WIDTH else 1
    while LANE_COUNT**level_count < envelopes.height:
        level_count += 1
    table_count, table_length = 2 * level_count * slot_count, get_table_length(envelopes.width)
    workspace = Workspace(
        envelopes,
        allocate_aligned(table_count * table_length, dtype).reshape(table_count, table_length),
        np.zeros((level_count, 2, slot_count), np.int64),
        np.empty((level_count + 1, BLOCK_SIZE), dtype),
        np.empty((level_count, LANE_COUNT + 1, 4, BLOCK_SIZE), dtype),
        np.zeros((2, envelopes.height), np.int64),
    )
    _fill_block(workspace.child_bounds[level_count], _CLOSED_BOUND)
    workspace.child_bounds[level_count, 0] = envelopes.positive_sums[-1]
    return workspace, SearchState(level_count, 0, 0, (0, 1, 0))


@helper
def _advance_search(workspace: Workspace, state: SearchState, steps_left: int) -> SearchState:
    """Split up to `steps_left` pairs. Stop early if too many boxes tie within rounding error."""
    (level, top, bottom, best), error, ambiguous_count = state, workspace.envelopes.error, 0
    max_ambiguous_count = min(BLOCK_SIZE + 2 * workspace.envelopes.height, _MAX_AMBIGUOUS_PAIRS)
    while (
        level < len(workspace.child_bounds) and steps_left and ambiguous_count < max_ambiguous_count
    ):
        bound, child = _pop_best_child(workspace.child_bounds[level])
        child_top = top * LANE_COUNT + child % LANE_COUNT
        child_bottom = bottom * LANE_COUNT + child // LANE_COUNT
        if (
            bound + error,
            -(child_bottom << 3 * level),
            ((child_top + 1) << 3 * level) - 1,
        ) <= best:
            level, top, bottom = level + 1, top // LANE_COUNT, bottom // LANE_COUNT
        elif not level:
            workspace.row_bounds[TOP_SIDE, child_top] = max(
                workspace.row_bounds[TOP_SIDE, child_top], bound + error
            )
            workspace.row_bounds[BOTTOM_SIDE, child_bottom] = max(
                workspace.row_bounds[BOTTOM_SIDE, child_bottom], bound + error
            )
            ambiguous_count = ambiguous_count + 1 if bound - error < best[0] else 0
            if (bound, -child_bottom, child_top) > best:
                best = bound, -child_bottom, child_top
        elif _sum_positive(workspace.envelopes, level, child_top, child_top):
            level, top, bottom, steps_left = level - 1, child_top, child_bottom, steps_left - 1
            lower_bound = max(best[0] - error, 0)
            _split_pair(workspace, level, top, bottom, lower_bound, bound < 2 * lower_bound)
    return SearchState(level, top, bottom, best)


@helper
def _pop_best_child(bounds: Array) -> tuple[int, int]:
    """Close the child with the highest bound, and return (bound, child index)."""
    lane_maxima = load_vector(bounds, 0)
    for start in range(LANE_COUNT, BLOCK_SIZE, LANE_COUNT):
        lane_maxima = maximum(lane_maxima, load_vector(bounds, start))
    max_bound, order = lane_maxima[0], 0
    for lane in range(LANE_COUNT):
        max_bound = max(max_bound, lane_maxima[lane])
    while bounds[np.uint64(order ^ (LANE_COUNT - 1))] != max_bound:
        order += 1
    child = order ^ (LANE_COUNT - 1)  # Ties go to the smallest bottom, then the largest top.
    bounds[child] = _CLOSED_BOUND
    return int(max_bound), child


@helper
def _fill_block(block: Array, value: int) -> None:
    for start in range(0, BLOCK_SIZE, LANE_COUNT):
        store_vector(block, start, make_zero_vector(block) + value)


@helper
def _sum_positive(envelopes: Envelopes, level: int, first: int, last: int) -> int:
    """Return the positive weight in the bands of the intervals `first` to `last` at `level`.

    An interval without any can be pruned: the best box's first and last rows both have some.
    """
    start, stop = first << 3 * level, get_interval_range(level, last, envelopes.height)[1]
    positive_sums = envelopes.positive_sums
    return (
        int(positive_sums[count_bands(stop)] - positive_sums[start // LANE_COUNT])
        if start < stop
        else 0
    )


@helper
def _split_pair(
    workspace: Workspace, level: int, top: int, bottom: int, lower_bound: int, use_prescan: bool
) -> None:
    """Compute the bounds of the 64 children of the interval pair (`top`, `bottom`).

    `use_prescan` suits a pair whose bound is near `lower_bound`: one scan against the whole top
    interval first prunes the bottoms that cannot reach `lower_bound`.
    """
    envelopes = workspace.envelopes
    bounds = workspace.child_bounds[level]
    segment_bounds = workspace.segment_bounds[level]
    bottom_table = workspace.tables[_fetch_table(workspace, BOTTOM_SIDE, level, bottom)]
    bottom_bounds = make_zero_vector(bounds) + lower_bound
    _fill_block(bounds, _CLOSED_BOUND)
    if top == bottom or not use_prescan:
        _fill_block(segment_bounds[LANE_COUNT, 0], envelopes.positive_sums[-1])
    else:
        parent = workspace.tables[
            _get_cache_slot(workspace, TOP_SIDE, level + 1, top // LANE_COUNT), top % LANE_COUNT :
        ]
        parent_bounds = workspace.segment_bounds[
            level + 1, bottom % LANE_COUNT, 0, top % LANE_COUNT :
        ]
        bottom_bounds = bound_max_subarrays(
            bottom_table, parent, parent_bounds, lower_bound, segment_bounds[LANE_COUNT]
        )
    for lane in range(LANE_COUNT):
        child_bottom = bottom * LANE_COUNT + lane
        if (
            bottom_bounds[lane] < lower_bound
            or _sum_positive(envelopes, level, top * LANE_COUNT, child_bottom) < lower_bound
        ):
            continue
        positive_sum = _sum_positive(envelopes, level, child_bottom, child_bottom)
        if positive_sum:
            top_table = workspace.tables[_fetch_table(workspace, TOP_SIDE, level, top)]
            parent_bounds = segment_bounds[LANE_COUNT, 0, lane:]
            if level:
                max_sums = bound_max_subarrays(
                    top_table, bottom_table[lane:], parent_bounds, lower_bound, segment_bounds[lane]
                )
            else:
                max_sums = find_max_subarrays(
                    top_table, bottom_table[lane:], parent_bounds, lower_bound
                )
            store_vector(bounds, lane * LANE_COUNT, max_sums)
            # Envelopes also cover inverted boxes (top below bottom), whose sums are negated.
            if top == bottom:
                for top_lane in range(lane + 1, LANE_COUNT):
                    bounds[lane * LANE_COUNT + top_lane] = _CLOSED_BOUND
                if level:
                    bounds[lane * LANE_COUNT + lane] = positive_sum


@helper
def _get_cache_slot(workspace: Workspace, side: int, level: int, group: int) -> int:
    slot_count = workspace.cache_tags.shape[2]
    return int((2 * level + side) * slot_count + (group & (slot_count - 1)))


@helper
def _fetch_table(workspace: Workspace, side: int, level: int, group: int) -> int:
    """Return the row of `tables` that holds a group's envelopes, filling it on a cache miss.

    The parent's table is always cached, because the search is depth-first.
    """
    slot = _get_cache_slot(workspace, side, level, group)
    if workspace.cache_tags.flat[slot] != group + 1:
        workspace.cache_tags.flat[slot] = group + 1
        parent = workspace.tables[0, :0]
        if level + 1 < len(workspace.cache_tags):
            parent = workspace.tables[
                _get_cache_slot(workspace, side, level + 1, group // LANE_COUNT),
                group % LANE_COUNT :,
            ]
        workspace.envelopes.fill_table(side, level, group, parent, workspace.tables[slot])
    return slot


@allocator
def find_candidate_edges(envelopes: Envelopes) -> tuple[Array, Array]:
    """Search in int32, and return the tops and bottoms within rounding error of the optimum.

    Both are empty if the int64 search would be faster. That search transposes a tall grid, which
    greatly shortens its worst case. The envelopes are tightened once the search has cost about as
    much as tightening does.
    """
    height, width = envelopes.height, envelopes.width
    max_steps = 16 * _COLUMNS_PER_CALL // width + 1
    if height > 2 * width:
        max_steps = min(max_steps, BLOCK_SIZE + height * width // 512)
    workspace, state = _initialize_search(envelopes, np.int32)
    for stage in range(2):
        state = _advance_search(
            workspace, state, max_steps if stage else min(max_steps, BLOCK_SIZE + height // 4)
        )
        if stage or state.level == len(workspace.child_bounds):
            break
        envelopes.tighten_bounds()
        workspace.cache_tags[:] = 0
    edges, counts = np.empty((2, height), np.int64), np.zeros(2, np.int64)
    for side in range(2):
        for row in range(height):
            if workspace.row_bounds[side, row] > state.best[0]:
                edges[side, counts[side]] = row + side
                counts[side] += 1
    is_conclusive = (
        state.level == len(workspace.child_bounds)
        and counts[TOP_SIDE] * counts[BOTTOM_SIDE] <= _MAX_AMBIGUOUS_PAIRS
    )
    return (
        edges[TOP_SIDE, : is_conclusive * counts[TOP_SIDE]],
        edges[BOTTOM_SIDE, : is_conclusive * counts[BOTTOM_SIDE]],
    )


_advance_search_int64 = kernel(_advance_search)


def search_rows(grid: Grid) -> Box:
    """Return the best box by the int64 search, or `EMPTY_BOX` if none scores above zero."""
    weights = grid.scores if isinstance(grid, DenseGrid) else grid.weights
    if grid.height**2 * grid.width <= _SCAN_CELLS_PER_WEIGHT * max(
        weights.size, _SETUP_COST_WEIGHTS
    ):
        return search_exhaustively(grid)
    dtype = np.dtype(np.int64)
    # Called from Python, because NumPy allocates large tables in huge pages.
    workspace, state = _initialize_search(
        build_dense_envelopes_int64(grid)
        if isinstance(grid, DenseGrid)
        else build_sparse_envelopes(grid, dtype),
        dtype,
    )
    while state.level < len(workspace.child_bounds):
        state = _advance_search_int64(workspace, state, _COLUMNS_PER_CALL // grid.width + 1)
    score, bottom, top = state.best
    return (
        search_edge_pairs(grid, np.array([top]), np.array([1 - bottom]), False)
        if score
        else EMPTY_BOX
    )
