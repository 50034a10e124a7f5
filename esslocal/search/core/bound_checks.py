"""Detection of an invalid bound: a set of boxes whose bound is below a member's score."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from esslocal.search.core.box_sets import BoxSet, BoxSpace
from esslocal.search.core.branch_and_bound import Term
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Array, Box

RELATIVE_TOLERANCE = 1e-5
"""The rounding error allowed in a bound, which may have been computed in float32."""


class InvalidBoundError(InputError):
    """A bound is below the score of a box in its set, so the search cannot be exact."""


@helper
def _contains_leaf(box_set: BoxSet, leaf: BoxSet) -> bool:
    l0, l1, t0, t1, r0, r1, b0, b1 = box_set
    left, top, right, bottom = leaf.largest()
    return l0 <= left <= l1 and t0 <= top <= t1 and r0 <= right <= r1 and b0 <= bottom <= b1


@helper
def _find_violating_set(space: BoxSpace, term: Term, leaf: BoxSet) -> BoxSet:
    """Return the first ancestor of `leaf` whose bound is below its score, or else `leaf`."""
    score, box_set = term.compute_bound(leaf), space.get_root()
    if score == -math.inf:
        return leaf
    magnitude = abs(score)
    while not space.is_leaf(box_set):
        bound = term.compute_bound(box_set)
        if bound < score - RELATIVE_TOLERANCE * magnitude:
            return box_set
        magnitude = max(magnitude, min(abs(bound), 1.0))  # A score near 0 may be a difference.
        first, second = space.split_set(box_set)
        box_set = first if _contains_leaf(first, leaf) else second
    return leaf


def to_leaf(box: Box) -> BoxSet:
    """Return the set whose only member is `box`."""
    left, top, right, bottom = box
    return BoxSet(left, left, top, top, right, right, bottom, bottom)


def check_ancestors(space: BoxSpace, term: Term, box: Box) -> None:
    """Raise `InvalidBoundError` unless `term` bounds `box` in each set of the search tree."""
    leaf = to_leaf(box)
    if (box_set := _find_violating_set(space, term, leaf)) != leaf:
        raise InvalidBoundError(
            f"the bound is not an upper bound: it is {term.compute_bound(box_set):.8g} for "
            f"{box_set}, but the box {box} in that set scores {term.compute_bound(leaf):.8g}"
        )


def sample_boxes(space: BoxSpace, box_count: int, seed: int = 0) -> Iterator[Box]:
    """Yield `box_count` random boxes of `space`, or all its boxes if there are no more."""
    start, *_, right, _, bottom = space.get_root()
    x_edges, y_edges = range(start, right + 1), range(start, bottom + 1)
    x_count, y_count = math.comb(len(x_edges), 2), math.comb(len(y_edges), 2)
    rng, total_count = random.Random(seed), x_count * y_count
    for index in range(min(box_count, total_count)):
        x_index, y_index = divmod(
            index if total_count <= box_count else rng.randrange(total_count), y_count
        )
        (left, right), (top, bottom) = _decode_pair(x_index), _decode_pair(y_index)
        yield start + left, start + top, start + right, start + bottom


def _decode_pair(index: int) -> tuple[int, int]:
    """Return the pair at `index` in the sequence (0, 1), (0, 2), (1, 2), (0, 3), …"""
    high = (1 + math.isqrt(1 + 8 * index)) // 2
    return index - math.comb(high, 2), high


@methods
class CheckedSpace(NamedTuple):
    """A `BoxSpace` that checks the bound of `term` whenever the search accepts a better box."""

    space: BoxSpace
    term: Term
    counterexample: Array
    """(4,): receives the box that fails the check, since a kernel cannot format a message."""

    def get_root(self) -> BoxSet:
        return self.space.get_root()

    def split_set(self, box_set: BoxSet) -> tuple[BoxSet, BoxSet]:
        return self.space.split_set(box_set)

    def is_leaf(self, box_set: BoxSet) -> bool:
        # The first test usually decides, which saves a call in the interpreted loop.
        if box_set.left_lo != box_set.left_hi or not self.space.is_leaf(box_set):
            return False
        if not self.space.is_leaf(_find_violating_set(self.space, self.term, box_set)):
            box = self.counterexample
            box[0], box[1], box[2], box[3] = box_set.largest()
            raise InvalidBoundError("the bound is not an upper bound")
        return True
