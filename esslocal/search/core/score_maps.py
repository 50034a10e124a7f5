"""Inputs and results of a search: score maps, weighted points, visual words and `Found`."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from esslocal.boxes import Shape
from esslocal.search.core.integral_images import check_cell_count
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.jit import kernel
from esslocal.utils.types import Array, Box, Size

PixelPredicate = Callable[[Array, Array], Array]
"""Maps pixel coordinates x and y to a mask of the pixels that a result covers."""


class Found(NamedTuple):
    """The result of a search."""

    box: Box
    """(left, top, right, bottom) in pixels, right and bottom exclusive, before any rotation."""
    score: float
    gap: float = 0.0
    """The optimality gap: no box scores above `score + gap`. Zero unless a budget ran out."""
    angle: float = 0.0
    """The clockwise rotation about the centre of `box`, in degrees."""

    def corners(self) -> Array:
        """Return the (4, 2) corner coordinates (x, y) of the box after rotation."""
        left, top, right, bottom = self.box
        centre, size = ((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)
        return Shape("rotated", centre, size, self.angle).outline()

    def bounds(self) -> Box:
        """Return the smallest axis-aligned integer box that contains the shape."""
        if not self.angle:
            return self.box
        corners = self.corners().round(6)
        (left, top), (right, bottom) = np.floor(corners.min(axis=0)), np.ceil(corners.max(axis=0))
        return int(left), int(top), int(right), int(bottom)


def as_map(scores: ArrayLike) -> Array:
    """Validate a 2-D array of any real dtype, and return it as contiguous float64.

    Masked cells become -inf.
    """
    array = to_numpy(scores)
    if array.ndim != 2 or not array.size:
        raise InputError(f"a score map needs rows and columns, but its shape is {array.shape}")
    if isinstance(array, np.ma.MaskedArray):
        return as_float_array(np.where(np.ma.getmaskarray(array), -np.inf, array.data), "scores")
    return as_float_array(array, "scores")


def as_float_array(values: ArrayLike, name: str) -> Array:
    """Return `values` as contiguous float64. `name` is the parameter to name in an error."""
    array = to_numpy(values)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    return np.ascontiguousarray(array, np.float64)


def as_integer_array(values: ArrayLike, name: str) -> Array:
    """Return `values` as contiguous int64, rejecting fractions. `name` is for the error."""
    array = to_numpy(values)
    if array.dtype.kind != "i" and has_fractions(array, name):
        raise InputError(f"{name} must be whole numbers; round them first")
    return np.ascontiguousarray(array, np.int64)


def has_fractions(array: Array, name: str) -> bool:
    """Return whether any value is not an integer. `name` is the parameter to name in an error."""
    floats = as_float_array(array, name)
    if not (is_valid := np.abs(floats) <= 2**53).all():
        raise InputError(f"{name} must be finite and within ±2**53; got {floats[~is_valid][0]}")
    return bool((floats != np.rint(floats)).any())


def as_size(size: Size) -> Size:
    """Validate a canvas size, and return it as integers (width, height)."""
    width, height = map(int, size)
    if not (0 < width < 2**31 and 0 < height < 2**31):
        raise InputError(
            f"size must be from 1 to {2**31 - 1} pixels per side; got {width}x{height}"
        )
    return width, height


def as_coordinates(x: ArrayLike, y: ArrayLike, values: Array) -> tuple[Array, Array]:
    """Return the int64 pixels that contain (`x`, `y`). They and `values` must all be (n,)."""
    columns, rows = _floor_to_pixels(to_numpy(x), "x"), _floor_to_pixels(to_numpy(y), "y")
    if values.ndim != 1 or not columns.shape == rows.shape == values.shape:
        raise InputError(
            "x, y and their values must be 1-D and equally long, but their shapes are "
            f"{columns.shape}, {rows.shape} and {values.shape}"
        )
    return columns, rows


def _floor_to_pixels(coordinates: Array, name: str) -> Array:
    if coordinates.dtype.kind != "i" and has_fractions(coordinates, name):
        coordinates = np.floor(coordinates)
    return np.ascontiguousarray(coordinates, np.int64)


class Points:
    """Weighted points, which every quality function accepts instead of a score map.

    `x`, `y` and `weights` are (n,). Coordinates are 0-based pixels on a canvas of `size`
    (width, height). A point with fractional coordinates belongs to the pixel that contains it. The
    weights of points in the same pixel add up.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike, size: Size) -> None:
        self.weights, self.size = as_float_array(weights, "weights"), as_size(size)
        self.x, self.y = _as_canvas_coordinates(x, y, self.weights, size)


class Words:
    """Points labelled with visual words.

    `x` and `y` are (n,) pixel coordinates on a canvas of `size`, as in `Points`. `words` is (n,)
    and holds each point's index in the codebook.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, words: ArrayLike, size: Size) -> None:
        self.words, self.size = as_integer_array(words, "words").copy(), as_size(size)
        self.x, self.y = _as_canvas_coordinates(x, y, self.words, size)
        self.word_range = (self.words.min(), self.words.max()) if len(self.words) else ()

    def weighted(self, weights: ArrayLike) -> Points:
        """Return these points weighted by `weights`, which has one entry per codebook word."""
        word_weights = as_float_array(weights, "weights")
        self.check_vocabulary(len(word_weights))
        return _WeightedWords(self, word_weights.copy())

    def check_vocabulary(self, vocabulary_size: int) -> None:
        """Raise `InputError` unless every word index is in [0, `vocabulary_size`)."""
        if invalid_words := [word for word in self.word_range if not 0 <= word < vocabulary_size]:
            raise InputError(
                f"word {invalid_words[0]} has no weight; "
                f"the weights are for words 0 to {vocabulary_size - 1}"
            )

    def remove_evidence(self, is_covered: PixelPredicate) -> Words:
        """Return the points that `is_covered` does not select."""
        keep = ~is_covered(self.x, self.y)
        return Words(self.x[keep], self.y[keep], self.words[keep], self.size)


class _WeightedWords(Points):
    """Points whose per-point weights are looked up lazily, which pyramid cells never need."""

    def __init__(self, words: Words, word_weights: Array) -> None:
        self.x, self.y, self.size = words.x, words.y, words.size
        self.words, self.word_weights = words.words, word_weights

    @functools.cached_property
    def weights(self) -> Array:  # type: ignore[override]
        return self.word_weights.take(self.words)


def _as_canvas_coordinates(
    x: ArrayLike, y: ArrayLike, values: Array, size: Size
) -> tuple[Array, Array]:
    """Return copies of `x` and `y`, checking that every point is on the canvas."""
    (x, y), (width, height) = as_coordinates(x, y, values), size
    if (outside := np.flatnonzero((x < 0) | (x >= width) | (y < 0) | (y >= height))).size:
        raise InputError(
            f"the point at ({x[outside[0]]}, {y[outside[0]]}) is outside the {width}x{height} "
            "canvas; coordinates are 0-based"
        )
    return x.copy(), y.copy()  # Kernels skip bounds checks, so the caller must not share these.


Scores = Array | Points


def as_scores(scores: ArrayLike | Points) -> Scores:
    """Return `Points` unchanged, and validate anything else as a score map."""
    return scores if isinstance(scores, Points) else as_map(scores)


def get_canvas_size(scores: Scores) -> Size:
    """Return the (width, height) of a score map or of the canvas of points."""
    return scores.size if isinstance(scores, Points) else (scores.shape[1], scores.shape[0])


def to_dense(scores: Scores) -> Array:
    """Return `scores` as a new (height, width) map."""
    return compute_weighted_sum([(scores, 1.0)])


def find_nonzero_pixels(scores: Scores) -> tuple[Array, Array, Array]:
    """Return the x, y and score of each pixel with a nonzero score, in row-major order."""
    if not isinstance(scores, Points):
        y, x = np.nonzero(scores)
        return x, y, scores[y, x]
    x, y, [totals] = aggregate_by_pixel([[(scores, 1.0)]])
    return x[totals != 0], y[totals != 0], totals[totals != 0]


def aggregate_by_pixel(
    sums: Sequence[Sequence[tuple[Points, float]]],
) -> tuple[Array, Array, Array]:
    """Evaluate each of `sums`, a list of (points, factor) to add up, at the occupied pixels.

    Returns x and y, (n,), of the pixels that contain a point, in row-major order, and the weights,
    (len(sums), n).
    """
    point_sets = {id(points.x): points for terms in sums for points, _ in terms}
    width = sums[0][0][0].size[0]
    flat_indices = [points.y * width + points.x for points in point_sets.values()]
    occupied, inverse = np.unique(np.concatenate(flat_indices), return_inverse=True)
    ends = np.cumsum([len(indices) for indices in flat_indices])
    inverse_by_set = dict(zip(point_sets, np.split(inverse, ends[:-1]), strict=True))
    weights = np.zeros((len(sums), len(occupied)))
    for row, terms in zip(weights, sums, strict=True):
        for points, factor in terms:
            row += np.bincount(inverse_by_set[id(points.x)], factor * points.weights, len(occupied))
    y, x = np.divmod(occupied, width)
    return x, y, weights


def compute_weighted_sum(terms: Sequence[tuple[Scores, float]]) -> Array:
    """Return the (height, width) map of Σ factor · scores over the pairs in `terms`."""
    width, height = get_canvas_size(terms[0][0])
    check_cell_count(width * height)
    score_map = np.zeros((height, width))
    for scores, factor in terms:
        if isinstance(scores, _WeightedWords):
            _scatter_add(scores.x, scores.y, scores.words, factor * scores.word_weights, score_map)
        elif isinstance(scores, Points):
            _scatter_add(
                scores.x, scores.y, np.arange(len(scores.x)), factor * scores.weights, score_map
            )
        else:
            score_map += factor * scores
    return score_map


@kernel
def _scatter_add(x: Array, y: Array, words: Array, weights: Array, score_map: Array) -> None:
    for point in range(len(x)):
        score_map[np.uint64(y[point]), np.uint64(x[point])] += weights[np.uint64(words[point])]


def erase_scores(scores: Scores, is_covered: PixelPredicate) -> Scores:
    """Return a copy of `scores` with zeros, or no points, where `is_covered` is true."""
    if isinstance(scores, Points):
        keep = ~is_covered(scores.x, scores.y)
        return Points(scores.x[keep], scores.y[keep], scores.weights[keep], scores.size)
    height, width = scores.shape
    remaining = scores.copy()
    remaining[is_covered(np.arange(width), np.arange(height)[:, None])] = 0
    return remaining
