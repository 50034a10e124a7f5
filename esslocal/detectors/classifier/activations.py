"""One class's additive scores in one image, as a map or as points, and their best boxes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from esslocal import search
from esslocal.box_ops import contains_points, scale_boxes
from esslocal.detectors.interface import Evidence
from esslocal.utils.types import Array, Size

MIN_RELATIVE_SUM = 0.1
"""A further box needs this fraction of the best box's sum. Weaker ones are mostly its margins."""


@dataclass(kw_only=True)
class Activation(ABC):
    """Weights whose sum in a box, less an offset per weight, is the box's quality."""

    weights: Array
    offset_unit: float
    """The amount that an offset of 1 subtracts from each weight."""
    default_offset: float = 0.0
    bias: float = 0.0
    """Added to a box's sum to give its score."""
    probability: float | None = None
    """If given, the score of the best box. The other boxes score in proportion to their sums."""

    def subtract_offset(self, offset: float | None) -> Array:
        """Return the weights less `offset` (None is the default) times `offset_unit`."""
        return self.weights - (self.default_offset if offset is None else offset) * self.offset_unit

    def find_boxes(self, offset: float | None, max_boxes: int) -> tuple[Array, Array]:
        """Return the (n,) scores and (n, 4) pixel boxes of the best boxes with a positive sum."""
        results: list[search.Found] = []
        for result in islice(self._iter_results(offset), max_boxes):
            if results and result.score < MIN_RELATIVE_SUM * results[0].score:
                break
            results.append(result)
        sums = np.array([result.score for result in results])
        boxes = self._to_pixels(np.array([result.box for result in results], float).reshape(-1, 4))
        if self.probability is None:
            return sums + self.bias, boxes
        return self.probability * sums / sums[:1], boxes

    @abstractmethod
    def compute_evidence(self, offset: float | None) -> Evidence:
        """Return the weights less the offset, at their pixel coordinates."""

    @abstractmethod
    def _iter_results(self, offset: float | None) -> Iterator[search.Found]: ...

    def _to_pixels(self, boxes: Array) -> Array:
        return boxes


@dataclass(kw_only=True)
class MapActivation(Activation):
    """(rows, columns) weights, whose cells tile an image of `size`."""

    size: Size

    def compute_evidence(self, offset: float | None) -> Evidence:
        rows, columns = np.indices(self.weights.shape).reshape(2, -1) + 0.5
        cell_width, cell_height = np.divide(self.size, self.weights.shape[::-1])
        weights = self.subtract_offset(offset).ravel()
        is_finite = np.isfinite(weights)
        return Evidence(
            *np.array([columns * cell_width, rows * cell_height, weights])[:, is_finite]
        )

    def _iter_results(self, offset: float | None) -> Iterator[search.Found]:
        height, width = self.weights.shape
        rows, columns = np.arange(height)[:, None], np.arange(width)
        return _iter_disjoint_boxes(search.best_box, columns, rows, self.subtract_offset(offset))

    def _to_pixels(self, boxes: Array) -> Array:
        return scale_boxes(boxes, self.weights.shape[::-1], self.size)


@dataclass(kw_only=True)
class PointActivation(Activation):
    """(n,) weights, one for each of `points`."""

    points: search.Words

    def compute_evidence(self, offset: float | None) -> Evidence:
        return Evidence(self.points.x, self.points.y, self.subtract_offset(offset))

    def _iter_results(self, offset: float | None) -> Iterator[search.Found]:
        x, y, weights = self.points.x, self.points.y, self.subtract_offset(offset)
        return _iter_disjoint_boxes(partial(search.best_box_of_points, x, y), x, y, weights)


class BinaryActivation(PointActivation):
    """Points whose visual words count once in a box, however often they occur."""

    def _iter_results(self, offset: float | None) -> Iterator[search.Found]:
        words = self.points.words
        word_weights = np.zeros(words.max(initial=0) + 1)
        word_weights[words] = self.subtract_offset(offset)
        return search.several(search.BinaryHistogram(self.points, word_weights), len(words), 0)


def _iter_disjoint_boxes(
    find_best_box: Callable[[Array], search.Found | None], x: Array, y: Array, weights: Array
) -> Iterator[search.Found]:
    """Yield the best box, then forbid the `weights` at its (`x`, `y`), while a sum is positive.

    Zeroing them instead, as `search.several` does, would make the next box surround the last.
    """
    while weights.max(initial=0) > 0 and (result := find_best_box(weights)):
        yield result
        weights = np.where(contains_points(result.box, x, y), -np.inf, weights)
