"""User-defined quality functions, specified by their upper bound."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numba.extending import is_jitted

from esslocal.search.core.bound_checks import (
    CheckedSpace,
    InvalidBoundError,
    check_ancestors,
    sample_boxes,
)
from esslocal.search.core.box_sets import BoxSet, BoxSpace
from esslocal.search.core.branch_and_bound import Budget, Engine, Term, advance_search, run_search
from esslocal.search.core.frontier import Frontier
from esslocal.search.core.quality import Quality
from esslocal.search.core.score_maps import as_size
from esslocal.search.core.terms import TermSum
from esslocal.utils.errors import InputError
from esslocal.utils.jit import kernel, methods
from esslocal.utils.types import Size

BoundFunction = Callable[[BoxSet], float]
_INVALID_BOUND_MESSAGE = (
    "a custom bound returned NaN or +inf; it must return a number, or -inf to forbid a set"
)
_SPOT_CHECK_BOX_COUNT = 16
"""The random boxes on which a bound is checked before its first search on a canvas."""
_class_counter = itertools.count()
_uncached_engine: Engine = kernel(advance_search, cache=False)


class Custom(Quality):
    """A quality function defined by `bound`, which maps a `BoxSet` to a float.

    `bound` must return an upper bound on the members' scores, and the exact score for a single box.
    A function under `numba.njit` is compiled into the search; any other is called from Python.
    `size`, (width, height), is needed only if no other part defines the canvas.

    The search raises an `InputError` if it finds a box that scores above the bound of a set that
    contains it. It does not look inside a pruned set, so test `bound` with `check_bound`.
    """

    def __init__(self, bound: BoundFunction, size: Size | None = None) -> None:
        self.bound, self.size = bound, size and as_size(size)

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        yield _make_term(self.bound)


def run_checked_search(
    custom_parts: list[Custom], space: BoxSpace, term: Term, frontier: Frontier, budget: Budget
) -> int:
    """Call `run_search`, and raise `InvalidBoundError` on a counterexample to a part's bound.

    The loop is compiled if all the bounds are. It is not cached on disk, because the cache key does
    not cover the user's code.
    """
    bounds = [part.bound for part in custom_parts]
    for bound in bounds:
        _check_random_boxes(bound, space)
    engine = _uncached_engine if all(map(is_jitted, bounds)) else advance_search
    custom_term = functools.reduce(TermSum, map(_make_term, bounds))
    checked_space = CheckedSpace(space, custom_term, np.zeros(4, np.int64))
    try:
        return run_search(checked_space, term, frontier, budget, engine)
    except InvalidBoundError:
        check_ancestors(space, custom_term, tuple(checked_space.counterexample.tolist()))
        raise


@functools.lru_cache(maxsize=64)
def _check_random_boxes(function: BoundFunction, space: BoxSpace) -> None:
    for box in sample_boxes(space, _SPOT_CHECK_BOX_COUNT):
        check_ancestors(space, _make_term(function), box)


@functools.lru_cache(maxsize=64)
def _make_term(function: BoundFunction) -> Term:
    @methods
    class CustomBound(NamedTuple):
        unused: int = 0

        def compute_bound(self, box_set: BoxSet) -> float:
            score = float(function(box_set))
            if not score < math.inf:
                raise InputError(_INVALID_BOUND_MESSAGE)
            return score

    CustomBound.__name__ += str(next(_class_counter))  # Numba identifies named tuples by name.
    return CustomBound()
