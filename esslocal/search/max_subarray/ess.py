"""The report's Algorithm 2 for a plain sum: four intervals and the bound f⁺(Rmax) + f⁻(Rmin)."""

from typing import NamedTuple

import numpy as np

from esslocal.search.core.box_sets import EMPTY_BOX, BoxSet, BoxSpace
from esslocal.search.core.branch_and_bound import run_search
from esslocal.search.core.frontier import BEST_SLOT, create_frontier
from esslocal.search.core.integral_images import check_cell_count, sum_box
from esslocal.search.max_subarray.matrices import Grid
from esslocal.utils.jit import kernel, methods
from esslocal.utils.types import Array, Box


@methods
class EssBound(NamedTuple):
    """The bound f⁺(Rmax) + f⁻(Rmin), from integral images of positive and negative weights."""

    positive: Array
    negative: Array

    def compute_bound(self, box_set: BoxSet) -> int:
        return sum_box(self.positive, box_set.largest()) + sum_box(
            self.negative, box_set.smallest()
        )


@kernel
def build_ess_bound(grid: Grid) -> EssBound:
    integrals = np.zeros((2, grid.height + 1, grid.width + 1), np.int64)
    positive, negative = integrals[0], integrals[1]
    weights = np.empty(grid.width, np.int64)
    for row in range(grid.height):
        weights[:] = 0
        grid.add_rows(row, row + 1, weights)
        positive_sum = negative_sum = 0
        for column in range(grid.width):
            weight = weights[column]
            positive_sum = positive_sum + max(weight, 0)
            negative_sum = negative_sum + min(weight, 0)
            positive[row + 1, column + 1] = positive[row, column + 1] + positive_sum
            negative[row + 1, column + 1] = negative[row, column + 1] + negative_sum
    return EssBound(positive, negative)


def search_ess(grid: Grid) -> Box:
    """Return the best box of `grid`, or `EMPTY_BOX` if none scores above zero."""
    check_cell_count(grid.height * grid.width)
    frontier = create_frontier(256, 0)
    run_search(
        BoxSpace(grid.width, grid.height), build_ess_bound(grid), frontier, batch_steps=2**20
    )
    left, top, right, bottom = frontier.sets[BEST_SLOT, ::2].tolist()
    return (left, top, right, bottom) if frontier.bounds[BEST_SLOT] else EMPTY_BOX
