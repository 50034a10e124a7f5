"""Itemset and graph patterns for `esslocal search`, as JSON."""

import math
from pathlib import Path

import msgspec

from esslocal.utils.text_io import read_json


class RelationRecord(msgspec.Struct, forbid_unknown_fields=True):
    """The allowed range of offsets between two of a pattern's words, given by index."""

    first: int
    second: int
    dx: tuple[float, float] = (-math.inf, math.inf)
    dy: tuple[float, float] = (-math.inf, math.inf)


class PatternRecord(msgspec.Struct, forbid_unknown_fields=True):
    """A weighted pattern of visual words: an itemset, or a graph if it has `relations`."""

    words: list[int]
    weight: float
    relations: list[RelationRecord] = []


def read_patterns(path: Path) -> list[PatternRecord]:
    """Read a JSON list of patterns."""
    return read_json(path, list[PatternRecord], 'a list of {"words", "weight", "relations"}')
