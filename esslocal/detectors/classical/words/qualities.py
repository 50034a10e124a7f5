"""Builds a quality function from a class's learned weights and an image's visual words.

The weights are named arrays, and each term is present only if its arrays are:

| Arrays                                | Term                                             |
|---------------------------------------|--------------------------------------------------|
| `cells`                               | A weight per pyramid cell and word               |
| `ring`                                | A weight per word in the local context ring      |
| `sides`, `width`                      | A weight per context strip and word              |
| `power`                               | The exponent of the area that divides the above  |
| `references`, `coefficients`, `gamma` | The χ² restriction kernel's landmark expansion   |
| `patterns`, `votes`                   | Boosted patterns and their weights, used alone   |
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from esslocal.detectors.classical.search_grid import SearchGrid, count_vocabulary
from esslocal.detectors.classical.words.layout import list_strips
from esslocal.detectors.classical.words.patterns import build_pattern_quality
from esslocal.features.encoding import ImageFeatures
from esslocal.search import Histogram, Pyramid, Quality, Ring, Sum, Words
from esslocal.search.bounds.regions import build_region_bound
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.quality import Region, WordQuality
from esslocal.search.core.score_maps import PixelPredicate
from esslocal.search.qualities.density import DensityBound
from esslocal.utils.types import Array, Arrays, Size

_HASH_MULTIPLIER = np.uint32(2654435761)
"""Hashes the points' indices, so that deduplication favours no corner of a cell."""


def deduplicate_words(features: ImageFeatures, grid: SearchGrid, deduplication_grid: int) -> Words:
    """Return the words on `grid`, with one occurrence of each per deduplication cell.

    `deduplication_grid` is the number of those cells along the long side; 0 keeps every point.
    """
    words = grid.locate_words(features)
    if not deduplication_grid:
        return words
    coarse_grid = SearchGrid.from_image_size(features.size, deduplication_grid)
    coarse = words if coarse_grid.size == grid.size else coarse_grid.locate_words(features)
    keys = (coarse.words * deduplication_grid + coarse.y) * deduplication_grid + coarse.x
    hashes = np.arange(len(keys), dtype=np.uint32) * _HASH_MULTIPLIER
    min_hashes = np.empty(count_vocabulary(features) * deduplication_grid**2, np.uint32)
    min_hashes[keys] = hashes
    np.minimum.at(min_hashes, keys, hashes)
    keep = np.flatnonzero(min_hashes[keys] == hashes)
    return Words(words.x[keep], words.y[keep], words.words[keep], words.size)


def build_word_quality(words: Words, weights: Arrays, theta: float) -> Quality:
    """Build the sum of the terms in `weights`. `theta` is the width of any context ring."""
    if "patterns" in weights:
        return build_pattern_quality(words, weights)
    terms = list(_build_linear_terms(words, weights, theta))
    if "power" in weights:
        terms = [AreaNormalized(terms, words.size, float(weights["power"]))]
    if "references" in weights:
        coefficients, gamma = weights["coefficients"], float(weights["gamma"])
        terms.append(Histogram(words, weights["references"], "exp-chi2", coefficients, gamma))
    return functools.reduce(operator.add, terms)


def compute_word_evidence(weights: Arrays, vocabulary_size: int) -> Array:
    """Return each word's weight. For a non-linear model, that is its total over all terms."""
    if "patterns" in weights:
        words = weights["patterns"][:, :-1]
        pattern_weights = np.broadcast_to(weights["votes"][:, None], words.shape)
        return np.bincount(words[words >= 0], pattern_weights[words >= 0], vocabulary_size)
    if "references" in weights:
        return np.asarray(weights["coefficients"] @ weights["references"])
    return np.asarray(weights["cells"][0])


def _build_linear_terms(words: Words, weights: Arrays, theta: float) -> Iterator[Quality]:
    if "cells" in weights:
        cell_scores = [words.weighted(cell_weights) for cell_weights in weights["cells"]]
        yield Pyramid(cell_scores) if len(cell_scores) > 1 else Sum(cell_scores[0])
    if "ring" in weights:
        yield Ring(words.weighted(weights["ring"]), theta)
    if "sides" in weights:
        yield ContextStrips(words, weights["sides"], float(weights["width"]))


class ContextStrips(WordQuality):
    """The sums over the four strips beside a box, with (4, words) `weights`."""

    def __init__(self, words: Words, weights: Array, width: float) -> None:
        super().__init__(words)
        self.weights, self.width = weights, width

    def get_regions(self) -> Iterator[Region]:
        for weights, strip in zip(self.weights, list_strips(self.width), strict=True):
            yield Region(self.words.weighted(weights), strip)


class AreaNormalized(Quality):
    """A sum of linear `qualities`, divided by the box's fraction of the image to the `exponent`."""

    def __init__(self, qualities: Sequence[Quality], size: Size, exponent: float) -> None:
        self.qualities, self.size, self.exponent = qualities, size, exponent

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        scale = math.prod(size) ** self.exponent
        bound = build_region_bound(
            region._replace(factor=region.factor * scale)
            for quality in self.qualities
            for region in quality.get_regions()
        )
        yield DensityBound(bound, self.exponent)

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        qualities = [quality.remove_evidence(is_covered) for quality in self.qualities]
        return self._copy_with(qualities=qualities)
