"""The open sets of a search: a fixed-capacity max-heap with an overflow stack, in flat arrays."""

from typing import Any, NamedTuple

import numpy as np

from esslocal.search.core.box_sets import BoxSet
from esslocal.utils.jit import allocator, methods
from esslocal.utils.types import Array

STACK_CAPACITY = 160
"""Enough for a depth-first descent, which pushes one set per bisection of four 32-bit intervals."""
BEST_SLOT = 0
"""The slot of the best box so far. The heap starts at slot 1; the stack grows down from the end."""


@methods
class Frontier(NamedTuple):
    """A priority queue of box sets, ordered by upper bound.

    When the heap is full, new sets go on the stack. The search becomes depth-first but stays exact.
    """

    bounds: Array
    """(slot,): the upper bound of each set."""
    sets: Array
    """(slot, 8): the fields of each `BoxSet`."""
    sizes: Array
    """(2,): the number of sets in the heap and in the stack."""

    def read_slot(self, slot: int) -> tuple[Any, BoxSet]:
        row = self.sets[slot]
        return self.bounds[slot], BoxSet(
            row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]
        )

    def write_slot(self, slot: int, bound: Any, box_set: BoxSet) -> None:
        self.bounds[slot] = bound
        row = self.sets[slot]
        row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7] = box_set

    def is_empty(self) -> bool:
        return bool(self.sizes[0] + self.sizes[1] == 0)

    def push_set(self, bound: Any, box_set: BoxSet) -> None:
        if self.sizes[1] or self.sizes[0] + 1 == len(self.bounds) - STACK_CAPACITY:
            self.sizes[1] += 1
            slot = len(self.bounds) - self.sizes[1]
        else:
            self.sizes[0] += 1
            slot = self.sizes[0]
            while slot > 1 and self.bounds[slot >> 1] < bound:
                self.copy_slot(slot >> 1, slot)
                slot >>= 1
        self.write_slot(slot, bound, box_set)

    def pop_set(self) -> tuple[Any, BoxSet]:
        """Remove and return the top of the stack, or the heap's maximum if the stack is empty."""
        if self.sizes[1]:
            self.sizes[1] -= 1
            return self.read_slot(len(self.bounds) - 1 - self.sizes[1])
        root_entry, last_slot = self.read_slot(1), self.sizes[0]
        self.sizes[0] -= 1
        slot, child = 1, 2
        while child < last_slot:
            child += self.bounds[child + 1] > self.bounds[child]
            if self.bounds[child] <= self.bounds[last_slot]:
                break
            self.copy_slot(child, slot)
            slot, child = child, 2 * child
        self.copy_slot(last_slot, slot)
        return root_entry

    def copy_slot(self, source: int, target: int) -> None:
        bound, box_set = self.read_slot(source)
        self.write_slot(target, bound, box_set)


@allocator
def create_frontier(capacity: int, lower_bound: float) -> Frontier:
    """Create an empty frontier whose best box is a sentinel that scores `lower_bound`.

    The sentinel wins all ties. `capacity` is the heap size. Bounds take the type of `lower_bound`:
    integer for a plain sum, and float otherwise.
    """
    slot_count = 1 + capacity + STACK_CAPACITY
    frontier = Frontier(
        np.empty(slot_count, np.array(lower_bound).dtype),
        np.empty((slot_count, 8), np.int64),
        np.zeros(2, np.int64),
    )
    frontier.bounds[BEST_SLOT], frontier.sets[BEST_SLOT] = lower_bound, -(2**31)
    return frontier


def get_upper_bound(frontier: Frontier) -> float:
    """Return an upper bound on the score of every box, whether visited or still in an open set."""
    heap_size, stack_size = frontier.sizes
    bounds = frontier.bounds
    return float(
        bounds[len(bounds) - stack_size :].max(initial=bounds[: 1 + min(heap_size, 1)].max())
    )
