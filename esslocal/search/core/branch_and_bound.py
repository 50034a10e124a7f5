"""The branch-and-bound loop (the report's Algorithm 2), generic over a space and a bound."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.frontier import BEST_SLOT, Frontier
from esslocal.utils.jit import helper, kernel


class Space(Protocol):
    """A search space: the set of all candidates, and the rule that partitions it."""

    def get_root(self) -> BoxSet: ...

    def is_leaf(self, box_set: BoxSet) -> bool: ...

    def split_set(self, box_set: BoxSet) -> tuple[BoxSet, BoxSet]:
        """Partition `box_set` into two disjoint subsets."""


class Term(Protocol):
    """The form of a quality function that the search loop evaluates."""

    def compute_bound(self, box_set: BoxSet) -> Any:
        """Return an upper bound on the members' scores, which is exact for a single box."""


class Budget(NamedTuple):
    """Limits after which a search returns its best box without proving it optimal.

    `seconds` is wall-clock time. `steps` is the number of box sets that may be split.
    """

    seconds: float = math.inf
    steps: float = math.inf


UNLIMITED_BUDGET = Budget()
_POLL_INTERVAL_SECONDS = 0.02
"""Target time between returns to Python, which handles Ctrl-C and checks the deadline."""


@helper
def _can_improve(bound: Any, box_set: BoxSet, best_score: Any, best_set: BoxSet) -> bool:
    """Return whether `box_set` may contain a box that beats `best_set`, by score or in a tie."""
    return bool(bound > best_score or (bound == best_score and box_set.can_win_tie(best_set)))


def advance_search(
    space: Space, term: Term, frontier: Frontier, steps_left: int, push_root: bool
) -> None:
    """Continue the search in `frontier` for at most `steps_left` splits.

    Each iteration pops the open set with the highest bound and descends through the better child of
    each split to a leaf. This finds feasible boxes early, and the best of them prunes most other
    sets before they reach the heap.
    """
    if push_root:
        frontier.push_set(term.compute_bound(space.get_root()), space.get_root())
    best_score, best_set = frontier.read_slot(BEST_SLOT)
    while steps_left and not frontier.is_empty():
        bound, box_set = frontier.pop_set()
        while _can_improve(bound, box_set, best_score, best_set):
            if space.is_leaf(box_set):
                best_score, best_set = bound, box_set
                break
            if not steps_left:
                frontier.push_set(bound, box_set)
                break
            steps_left -= 1
            box_set, other_set = space.split_set(box_set)
            bound, other_bound = term.compute_bound(box_set), term.compute_bound(other_set)
            if _can_improve(other_bound, other_set, bound, box_set):
                bound, box_set, other_bound, other_set = other_bound, other_set, bound, box_set
            if _can_improve(other_bound, other_set, best_score, best_set):
                frontier.push_set(other_bound, other_set)
    frontier.write_slot(BEST_SLOT, best_score, best_set)


Engine = Callable[[Space, Term, Frontier, int, bool], None]
"""The signature of `advance_search`, compiled or interpreted."""
compiled_engine: Engine = kernel(advance_search)


def run_search(
    space: Space,
    term: Term,
    frontier: Frontier,
    budget: Budget = UNLIMITED_BUDGET,
    engine: Engine = compiled_engine,
    batch_steps: int = 64,
) -> int:
    """Search until no set is open, or until `budget` is exhausted and a feasible box is known.

    The result is left in `frontier`. The clock is first read after `batch_steps` steps, and the
    batch size then adapts to the poll interval. Returns the total step count passed to `engine`.
    """
    engine(space, term, frontier, total_steps := int(max(1, min(batch_steps, budget.steps))), True)
    now = time.perf_counter()
    deadline = now + budget.seconds
    while not frontier.is_empty():
        is_exhausted = total_steps >= budget.steps or now >= deadline
        if is_exhausted and frontier.bounds[BEST_SLOT] > -math.inf:
            break
        steps = 16 if is_exhausted else int(max(1, min(batch_steps, budget.steps - total_steps)))
        engine(space, term, frontier, steps, False)
        total_steps, previous_time, now = total_steps + steps, now, time.perf_counter()
        if 2 * (now - previous_time) < min(_POLL_INTERVAL_SECONDS, deadline - now):
            batch_steps *= 2
        elif now - previous_time > 2 * _POLL_INTERVAL_SECONDS:
            batch_steps = max(1, batch_steps // 2)
    return total_steps
