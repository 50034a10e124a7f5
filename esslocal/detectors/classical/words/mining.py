"""Mines the itemsets and graphs of highest weighted support, by branch and bound.

Each box has a signed weight, and a pattern's gain is |Σ weights| over the boxes that contain it. An
extension of the pattern occurs in a subset of those boxes, so at best it keeps all the positive
weights and none of the negative ones, or the reverse. That bounds a whole branch (Nowozin et al.,
*Weighted Substructure Mining for Image Analysis*, 2007).

A graph here is a path of distinct words, each to the right of its predecessor or below it.
"""

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.search import Words
from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array

RIGHT_EDGE = 0
BELOW_EDGE = 1
"""The edge types of a graph. Each equals the index of the axis along which it leads."""
_NO_MATCH = np.iinfo(np.int16).max


class MinedPattern(NamedTuple):
    """An unweighted pattern: an itemset's sorted words, or a graph's words and edge types."""

    words: tuple[int, ...]
    edges: tuple[int, ...] = ()


class Transactions:
    """The points in each of some boxes, indexed for mining. Coordinates are below 2¹⁵ − 1."""

    def __init__(self, box_contents: Sequence[Words], vocabulary_size: int) -> None:
        self.box_count, self.vocabulary_size = len(box_contents), vocabulary_size
        point_counts = [len(points.words) for points in box_contents]
        box_indices = np.repeat(np.arange(self.box_count), point_counts)
        words = np.concatenate([points.words for points in box_contents])
        coordinates = np.hstack([[points.x, points.y] for points in box_contents]).astype(np.int16)
        self.max_coordinates = np.full((2, self.box_count, vocabulary_size), -1, np.int16)
        """(axes, boxes, words): the word's highest coordinate in the box, or −1."""
        flat_indices = box_indices * vocabulary_size + words
        for axis in (0, 1):
            np.maximum.at(self.max_coordinates[axis].ravel(), flat_indices, coordinates[axis])
        order = np.argsort(words)
        self._box_indices, self._coordinates = box_indices[order], coordinates[:, order]
        self._word_starts = np.searchsorted(words[order], np.arange(vocabulary_size + 1))

    def find_match_ends(self, pattern: MinedPattern, prefix_ends: Array | None = None) -> Array:
        """Return (axes, boxes): the lowest coordinate of the last word in a match of `pattern`.

        `prefix_ends` is the result for the pattern without its last word, if the caller has it.
        """
        *prefix, word = pattern.words
        rows = slice(self._word_starts[word], self._word_starts[word + 1])
        box_indices, coordinates = self._box_indices[rows], self._coordinates[:, rows]
        if prefix:
            if prefix_ends is None:
                prefix_ends = self.find_match_ends(MinedPattern(tuple(prefix), pattern.edges[:-1]))
            if pattern.edges:
                keep = coordinates[pattern.edges[-1]] > prefix_ends[pattern.edges[-1], box_indices]
            else:
                keep = prefix_ends[0, box_indices] < _NO_MATCH
            box_indices, coordinates = box_indices[keep], coordinates[:, keep]
        ends = np.full((2, self.box_count), _NO_MATCH, np.int16)
        for axis in (0, 1):
            np.minimum.at(ends[axis], box_indices, coordinates[axis])
        return ends

    def match_pattern(self, pattern: MinedPattern) -> Array:
        """Return a mask of the boxes that contain `pattern`."""
        return np.asarray(self.find_match_ends(pattern)[0] < _NO_MATCH)


def mine_patterns(
    transactions: Transactions,
    weights: Array,
    max_count: int,
    length_weights: Sequence[float],
    excluded: Collection[MinedPattern] = (),
) -> list[tuple[float, MinedPattern]]:
    """Find the patterns of highest gain, exactly.

    Parameters
    ----------
    transactions, weights
        The boxes, and a signed weight for each.
    max_count
        The number of patterns to return. There are fewer if no others have a positive gain.
    length_weights
        The factor on the gain of a pattern of one word, of two, and so on up to the maximum
        length. The factors must not increase.
    excluded
        Patterns that are not returned. Their extensions may be.

    Returns
    -------
    Pairs of gain and pattern, by descending gain.
    """
    heap: list[tuple[float, MinedPattern]] = []
    weights, vocabulary_size = weights.astype(np.float32), transactions.vocabulary_size

    def get_lower_bound() -> float:
        return heap[0][0] if len(heap) == max_count else 0.0

    def expand_pattern(parent: MinedPattern, ends: Array) -> None:
        length, supports = (
            len(parent.words),
            _compute_child_supports(transactions, parent, ends, weights),
        )
        gains = length_weights[length] * np.abs(supports[0] - supports[1])
        for index in _rank_above(gains, get_lower_bound()):
            if gains[index] <= get_lower_bound():
                break
            if (child := _make_child(parent, index, vocabulary_size)) not in excluded:
                push = heapq.heapreplace if len(heap) == max_count else heapq.heappush
                push(heap, (float(gains[index]), child))
        if length + 1 < len(length_weights):
            upper_bounds = length_weights[length + 1] * supports.max(axis=0)
            for index in _rank_above(upper_bounds, get_lower_bound()):
                if upper_bounds[index] <= get_lower_bound():
                    break
                child = _make_child(parent, index, vocabulary_size)
                expand_pattern(child, transactions.find_match_ends(child, ends))

    expand_pattern(MinedPattern(()), np.zeros((2, transactions.box_count), np.int16))
    return sorted(heap, reverse=True)


def _rank_above(values: Array, threshold: float) -> list[int]:
    """Return the indices of the `values` above `threshold`, by descending value."""
    indices = np.flatnonzero(values > threshold)
    return [*indices[np.argsort(-values[indices], kind="stable")].tolist()]


def _make_child(parent: MinedPattern, index: int, vocabulary_size: int) -> MinedPattern:
    """Decode a child's `index`: one block of words per edge type, then one block for itemsets."""
    edge, word = divmod(index, vocabulary_size)
    return MinedPattern((*parent.words, word), (*parent.edges, edge) if edge <= BELOW_EDGE else ())


def _compute_child_supports(
    transactions: Transactions, parent: MinedPattern, ends: Array, weights: Array
) -> Array:
    """Return (2, children): the positive and negative weight of the boxes that contain each."""
    supports = np.zeros((2, 3, transactions.vocabulary_size), np.float32)
    max_coordinates = transactions.max_coordinates
    if len(parent.words) == len(parent.edges) + 1:
        for edge in (RIGHT_EDGE, BELOW_EDGE):
            _accumulate_supports(max_coordinates[edge], ends[edge], weights, *supports[:, edge])
        supports[..., parent.words] = 0
    if not parent.edges:
        thresholds = np.where(ends[0] < _NO_MATCH, np.int16(-1), ends[0])
        _accumulate_supports(max_coordinates[0], thresholds, weights, *supports[:, -1])
        supports[:, -1, : max(parent.words, default=-1) + 1] = 0
    return supports.reshape(2, -1)


@fast_kernel
def _accumulate_supports(
    max_coordinates: Array, thresholds: Array, weights: Array, positive: Array, negative: Array
) -> None:
    """Add each box's |weight|, by its sign, to the words that it has beyond its threshold."""
    for box in range(len(thresholds)):
        if thresholds[box] < _NO_MATCH and weights[box]:
            supports, coordinates = positive if weights[box] > 0 else negative, max_coordinates[box]
            threshold, magnitude = thresholds[box], abs(weights[box])
            for word in range(len(supports)):
                supports[word] += magnitude if coordinates[word] > threshold else np.float32(0)
