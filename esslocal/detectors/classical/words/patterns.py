"""Converts mined patterns to the rows of a model file, and those rows to a quality function.

A row is up to three words, padded with −1, and then the index of its edge types in
`_EDGE_SEQUENCES`.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from esslocal.detectors.classical.words.mining import BELOW_EDGE, RIGHT_EDGE, MinedPattern
from esslocal.search import BinaryHistogram, Pattern, Patterns, Quality, Relation, Words
from esslocal.utils.types import Array, Arrays

_MAX_WORDS = 3
ROW_LENGTH = _MAX_WORDS + 1
_EDGE_SEQUENCES = [
    edges
    for edge_count in range(_MAX_WORDS)
    for edges in itertools.product((RIGHT_EDGE, BELOW_EDGE), repeat=edge_count)
]
_POSITIVE_RANGE = 1, math.inf
_UNBOUNDED_RANGE = -math.inf, math.inf
_OFFSET_RANGES = {
    RIGHT_EDGE: (_POSITIVE_RANGE, _UNBOUNDED_RANGE),
    BELOW_EDGE: (_UNBOUNDED_RANGE, _POSITIVE_RANGE),
}
"""The x and y offsets that each edge type allows between two words."""


def encode_patterns(patterns: Sequence[MinedPattern]) -> Array:
    """Return the (n, 4) rows that store `patterns`."""
    rows = [
        [*words, *[-1] * (_MAX_WORDS - len(words)), _EDGE_SEQUENCES.index(edges)]
        for words, edges in patterns
    ]
    return np.array(rows, np.int64).reshape(-1, ROW_LENGTH)


def validate_patterns(rows: Array, vocabulary_size: int) -> None:
    """Raise a `ValueError` unless `rows` are encoded patterns."""
    has_valid_edges = np.isin(rows[:, -1], range(len(_EDGE_SEQUENCES))).all()
    if rows.dtype.kind != "i" or not has_valid_edges or (rows[:, :-1] >= vocabulary_size).any():
        raise ValueError(
            f"patterns must be integer rows of words below {vocabulary_size} and an edge index "
            f"below {len(_EDGE_SEQUENCES)}"
        )


def decode_pattern(row: Sequence[int], weight: float) -> Pattern:
    """Convert a stored `row` to a search `Pattern` that adds `weight` to a box's score."""
    *words, edge_index = row
    relations = [
        Relation(node, node + 1, *_OFFSET_RANGES[edge])
        for node, edge in enumerate(_EDGE_SEQUENCES[edge_index])
    ]
    return Pattern([word for word in words if word >= 0], weight, relations)


def build_pattern_quality(words: Words, weights: Arrays) -> Quality:
    """Build the sum of the weights of the patterns in a box.

    One-word patterns become a binary histogram, which is faster to search.
    """
    rows, pattern_weights = weights["patterns"], weights["votes"]
    is_single = rows[:, 1] < 0
    longer_patterns = map(
        decode_pattern, rows[~is_single].tolist(), pattern_weights[~is_single].tolist(), strict=True
    )
    bin_count = words.words.max(initial=0) + 1
    word_weights = np.bincount(rows[is_single, 0], pattern_weights[is_single], bin_count)
    return BinaryHistogram(words, word_weights) + Patterns(words, [*longer_patterns])
