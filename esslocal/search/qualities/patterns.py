"""Itemsets and small graphs (§6.4): weighted tests for the presence of word patterns in the box.

A pattern is present when each of its clauses has a match inside the box. An itemset has one clause
per word, whose matches are that word's points. A graph has one clause, whose matches are the
bounding boxes of its embeddings.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.fixed_point import choose_scale
from esslocal.search.core.quality import WordQuality
from esslocal.search.core.score_maps import Words
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Array, Box, Size

MAX_MATCHES = 2**21
_MAX_DEPTH = 48
"""The number of nested box sets whose match lists are kept."""
_UNBOUNDED_RANGE = (-math.inf, math.inf)


class Relation(NamedTuple):
    """A graph edge: node `second` is offset from node `first` by `dx` and `dy`.

    Nodes are indices into `Pattern.words`, and the offsets are closed ranges in pixels.
    """

    first: int
    second: int
    dx: tuple[float, float] = _UNBOUNDED_RANGE
    dy: tuple[float, float] = _UNBOUNDED_RANGE


class Pattern(NamedTuple):
    """Visual words that score `weight` if all of them occur in the box.

    With `relations`, they must occur at distinct points that satisfy every relation.
    """

    words: Sequence[int]
    weight: float
    relations: Sequence[Relation] = ()


class Patterns(WordQuality):
    """The total weight of the `patterns` that are present among the `words` in the box."""

    def __init__(self, words: Words, patterns: Sequence[Pattern]) -> None:
        for pattern in patterns:
            nodes = range(len(pattern.words))
            has_valid_relations = all(
                relation[0] != relation[1] and {*relation[:2]} <= {*nodes}
                for relation in pattern.relations
            )
            if not (nodes and has_valid_relations and math.isfinite(pattern.weight)):
                raise InputError(
                    f"{pattern} needs words, a finite weight, and relations among them"
                )
        super().__init__(words)
        self.patterns = patterns

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        rows, clause, match_count = [np.empty((0, 6), np.int64)], 0, 0
        for index, clauses in enumerate(find_matches(self.words, self.patterns)):
            for boxes in clauses:
                rows.append(np.column_stack([boxes, np.tile([clause, index], (len(boxes), 1))]))
                clause, match_count = clause + 1, _check_match_count(match_count + len(boxes))
        scale = choose_scale(sum(abs(pattern.weight) for pattern in self.patterns))
        match_lists = np.empty((_MAX_DEPTH, match_count), np.int32)
        levels = np.zeros((_MAX_DEPTH, 10), np.int64)
        match_lists[0], levels[0] = np.arange(match_count), [-(2**40), 2**40] * 4 + [match_count, 0]
        weights = np.array(
            [scale.quantize_weight(pattern.weight) for pattern in self.patterns], np.int64
        )
        yield PatternBound(
            np.concatenate(rows), weights, scale.unit, match_lists, levels, np.zeros(1, np.int64)
        )


def find_matches(words: Words, patterns: Sequence[Pattern]) -> Iterator[list[Array]]:
    """Yield for each pattern a list with the (n, 4) matching boxes of each clause.

    The list is empty if the pattern does not occur in `words`.
    """
    points_by_word = defaultdict(list)
    for point, word in enumerate(words.words.tolist()):
        points_by_word[word].append(point)
    for pattern in patterns:
        if not all(word in points_by_word for word in pattern.words):
            yield []
            continue
        if pattern.relations:
            groups = [
                _find_embeddings(words, [points_by_word[word] for word in pattern.words], pattern)
            ]
        else:
            groups = [
                np.array(points_by_word[word])[:, None] for word in dict.fromkeys(pattern.words)
            ]
        coordinates = [(words.x[group], words.y[group]) for group in groups if len(group)]
        yield [
            np.column_stack([x.min(1), y.min(1), x.max(1) + 1, y.max(1) + 1])
            for x, y in coordinates
        ]


def _find_embeddings(words: Words, candidates: list[list[int]], pattern: Pattern) -> Array:
    """Return all assignments of distinct points to nodes that satisfy the pattern's relations.

    `candidates` lists each node's point indices. The result is (n, node), built node by node.
    """
    embeddings = np.empty((1, 0), np.int64)
    for node, points in enumerate(candidates):
        _check_match_count(len(embeddings) * len(points))
        embeddings = np.column_stack(
            [embeddings.repeat(len(points), axis=0), np.tile(points, len(embeddings))]
        )
        keep = (embeddings[:, :-1] != embeddings[:, -1:]).all(axis=1)
        for first, second, dx, dy in pattern.relations:
            if max(first, second) == node:
                for coordinates, (low, high) in ((words.x, dx), (words.y, dy)):
                    offsets = coordinates[embeddings[:, second]] - coordinates[embeddings[:, first]]
                    keep &= (low <= offsets) & (offsets <= high)
        embeddings = embeddings[keep]
    return embeddings


def _check_match_count(match_count: int) -> int:
    if match_count > MAX_MATCHES:
        raise InputError(f"the patterns have over {MAX_MATCHES:,} matches; use rarer words")
    return match_count


@helper
def _contains_match(box: Box, match: Array) -> bool:
    return bool(
        (box[0] <= match[0]) & (box[1] <= match[1]) & (match[2] <= box[2]) & (match[3] <= box[3])
    )


@helper
def _contains_set(level: Array, box_set: BoxSet) -> bool:
    for index in range(0, 8, 2):
        if box_set[index] < level[index] or box_set[index + 1] > level[index + 1]:
            return False
    return True


@methods
class PatternBound(NamedTuple):
    """Counts the patterns present in Rmin, and the positive ones present in Rmax.

    Each set on the path from the root keeps a list of its undecided matches, and its subsets test
    only those.
    """

    matches: Array
    """(match, 6): its box, clause index and pattern index, sorted by clause."""
    weights: Array
    unit: float
    match_lists: Array
    """(depth, match): the indices of the undecided matches at each depth."""
    levels: Array
    """(depth, 10): the `BoxSet`, the length of its list, and the weight already decided."""
    depth: Array

    def compute_bound(self, box_set: BoxSet) -> float:
        depth = min(self.depth[0], _MAX_DEPTH - 2)
        while not _contains_set(self.levels[depth], box_set):
            depth -= 1
        parent_list, child_list = self.match_lists[depth], self.match_lists[depth + 1]
        length, decided_weight = self.levels[depth, 8], self.levels[depth, 9]
        read_index = write_index = undecided_weight = 0
        while read_index < length:
            pattern = self.matches[parent_list[read_index], 5]
            pattern_start = write_index
            is_possible = True
            while read_index < length and self.matches[parent_list[read_index], 5] == pattern:
                clause = self.matches[parent_list[read_index], 4]
                clause_start = write_index
                is_satisfied = False
                while read_index < length and self.matches[parent_list[read_index], 4] == clause:
                    match, child_list[write_index] = (
                        self.matches[parent_list[read_index]],
                        parent_list[read_index],
                    )
                    is_satisfied |= _contains_match(box_set.smallest(), match)
                    write_index += _contains_match(box_set.largest(), match)
                    read_index += 1
                is_possible &= write_index > clause_start
                write_index = clause_start if is_satisfied else write_index
            if not is_possible:
                write_index = pattern_start
            elif write_index == pattern_start:
                decided_weight += self.weights[pattern]
            else:
                undecided_weight += max(self.weights[pattern], 0)
        self.depth[0] = depth + 1
        level = self.levels[depth + 1]
        for index in range(8):
            level[index] = box_set[index]
        level[8], level[9] = write_index, decided_weight
        return float((decided_weight + undecided_weight) * self.unit)
