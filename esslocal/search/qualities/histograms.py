"""Quality functions of the box's word histogram: kernels with references, and binary counts.

The *inner* points of a box set are in Rmin, and its *margin* points are in Rmax but not in Rmin.
They confine each word's count c, and the total n, to a range. Within those ranges the score is
replaced by a linear upper bound, a plane. The plane assigns each margin point a weight, so the
strip bound applies. Its error is about quadratic in the ranges.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from esslocal.search.bounds.sorted_points import SortedPoints, sort_points
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.fixed_point import choose_scale
from esslocal.search.core.quality import WordQuality
from esslocal.search.core.score_maps import Words, as_float_array
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, methods, summing_kernel
from esslocal.utils.types import Array, Size

Kernel = Literal["intersection", "chi2", "exp-chi2"]
KERNELS: tuple[Kernel, ...] = "intersection", "chi2", "exp-chi2"


class Histogram(WordQuality):
    """Σ coefficient · k(h, q), for the box's word histogram h and each reference histogram q.

    `references` is (m, vocabulary), or one such row, and `coefficients` is (m,), 1 by default. h
    and q are L1-normalized, and a box without points has h = 0. `kernel` selects k: Σ min(h, q) for
    `intersection`, −χ²(h, q) for `chi2`, and exp(−χ²(h, q) / `gamma`) for `exp-chi2`.
    """

    def __init__(
        self,
        words: Words,
        references: ArrayLike,
        kernel: Kernel = "chi2",
        coefficients: ArrayLike | None = None,
        gamma: float = 1.0,
    ) -> None:
        rows = np.atleast_2d(as_float_array(references, "references"))
        if kernel not in KERNELS:
            raise InputError(f"unknown kernel {kernel!r}; choose from {', '.join(KERNELS)}")
        if rows.ndim > 2 or not (np.isfinite(rows).all() and (rows >= 0).all() and gamma > 0):
            raise InputError(
                "references must be rows of finite counts of 0 or more, and gamma must be above 0; "
                f"got the shape {rows.shape} and gamma={gamma}"
            )
        factors = as_float_array(
            np.ones(len(rows)) if coefficients is None else coefficients, "coefficients"
        )
        if factors.shape != (len(rows),) or not np.isfinite(factors).all():
            raise InputError(
                f"{len(rows)} references need as many finite coefficients; got {factors.tolist()}"
            )
        words.check_vocabulary(rows.shape[1])
        super().__init__(words)
        self.kernel, self.gamma = kernel, float(gamma)
        self.references, self.coefficients = rows, factors

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        present_words, points, counts = _index_words(self.words)
        reference_sums = self.references.sum(axis=1, keepdims=True)
        normalized = np.ascontiguousarray(
            self.references[:, present_words] / np.where(reference_sums, reference_sums, 1)
        )
        shared_fields = points, counts, normalized, np.sign(reference_sums[:, 0]), self.coefficients
        if self.kernel == "intersection":
            yield IntersectionBound(*shared_fields)
        else:
            gamma = self.gamma if self.kernel == "exp-chi2" else 0.0
            yield ChiSquaredBound(*shared_fields, gamma, *np.empty((2, len(present_words))))


class BinaryHistogram(WordQuality):
    """The total weight of the distinct words in the box. `weights` is (vocabulary,)."""

    def __init__(self, words: Words, weights: ArrayLike) -> None:
        super().__init__(words)
        self.weights = as_float_array(weights, "weights").copy()
        words.check_vocabulary(len(self.weights))
        if not np.isfinite(self.weights[words.words]).all():
            raise InputError("a binary histogram needs finite weights")

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        present_words, points, counts = _index_words(self.words)
        scale = choose_scale(np.abs(self.weights[present_words]).sum())
        weights = np.rint(self.weights[present_words] / scale.unit).astype(np.int64)
        yield BinaryBound(points, counts, weights, scale.unit, np.empty_like(weights))


def _index_words(words: Words) -> tuple[Array, SortedPoints, Array]:
    """Return the distinct words, the points keyed by index into them, and a count buffer."""
    present_words, keys = np.unique(words.words, return_inverse=True)
    return (
        present_words,
        sort_points(words.x, words.y, keys),
        np.empty((2, len(present_words)), np.int32),
    )


@methods
class BinaryBound(NamedTuple):
    """Bounds a binary histogram by a weight per margin point.

    A word counts in full if it has an inner point, or a positive weight and several margin points.
    The weight of any other word is divided among its margin points.
    """

    points: SortedPoints
    counts: Array
    weights: Array
    unit: float
    slopes: Array

    def compute_bound(self, box_set: BoxSet) -> float:
        ranks = self.points.to_ranks(box_set)
        self.points.count_points(ranks, self.counts)
        score = 0
        for word in range(len(self.weights)):
            inner_count = self.counts[0, word]
            margin_count = self.counts[1, word]
            weight = self.weights[word]
            is_counted = (inner_count > 0) | ((margin_count > 1) & (weight > 0))
            score += weight * is_counted
            self.slopes[word] = 0 if is_counted else weight
        for word in range(len(self.weights)):
            if self.counts[1, word] > 1:
                self.slopes[word] = -(-self.slopes[word] // int(self.counts[1, word]))
        return float((score + self.points.bound_margin(ranks, self.slopes)) * self.unit)


@methods
class IntersectionBound(NamedTuple):
    """Bounds the histogram intersection by the extreme frequency of each word.

    A frequency is maximal if the box adds only that word's margin points, and minimal if it adds
    only the others.
    """

    points: SortedPoints
    counts: Array
    histograms: Array
    """(reference, word): the L1-normalized references."""
    histogram_sums: Array
    """(reference,): 1, or 0 for an empty reference."""
    coefficients: Array

    def compute_bound(self, box_set: BoxSet) -> float:
        inner_total, margin_total = self.points.count_points(
            self.points.to_ranks(box_set), self.counts
        )
        score = 0.0
        for index in range(len(self.histogram_sums)):
            coefficient = self.coefficients[index]
            intersection = _bound_intersection(
                self.counts, self.histograms[index], inner_total, margin_total, coefficient >= 0
            )
            score += coefficient * min(intersection, self.histogram_sums[index])
        return score


@summing_kernel
def _bound_intersection(
    counts: Array, reference: Array, inner_total: int, margin_total: int, is_upper: bool
) -> float:
    """Return an upper bound on Σ min(h, q) if `is_upper`, or else a lower bound."""
    intersection, total = 0.0, float(inner_total if is_upper else inner_total + margin_total)
    for word in range(len(reference)):
        inner_count, margin_count = float(counts[0, word]), float(counts[1, word])
        count, point_count = (
            (inner_count + margin_count, total + margin_count)
            if is_upper
            else (inner_count, total - margin_count)
        )
        intersection += min(count / max(point_count, 1.0), reference[word])
    return intersection


@methods
class ChiSquaredBound(NamedTuple):
    """Bounds the χ² kernels by a plane, and by the range of each word's term.

    For a box with points, −χ² = 4 Σ φ − 1 − Σ q, where φ = q c / (c + q n) for each word.
    """

    points: SortedPoints
    counts: Array
    histograms: Array
    histogram_sums: Array
    coefficients: Array
    gamma: float
    """The bandwidth of `exp-chi2`, or zero for −χ² itself."""
    slopes: Array
    weights: Array

    def compute_bound(self, box_set: BoxSet) -> float:
        ranks = self.points.to_ranks(box_set)
        inner_total, margin_total = self.points.count_points(ranks, self.counts)
        min_total, max_total = max(inner_total, 1), max(inner_total + margin_total, 1)
        empty_score = range_bound = plane_bound = 0.0
        self.weights[:] = 0
        for index in range(len(self.histogram_sums)):
            coefficient, reference_sum = self.coefficients[index], self.histogram_sums[index]
            low, high, base, total_slope = _fit_plane(
                self.counts,
                self.histograms[index],
                min_total,
                max_total,
                coefficient >= 0,
                self.slopes,
            )
            low = min(4 * low - 1 - reference_sum, 0.0)
            high = min(4 * high - 1 - reference_sum, 0.0)
            empty_score += coefficient * _apply_kernel(-reference_sum, self.gamma)
            range_bound += coefficient * _apply_kernel(
                high if coefficient >= 0 else low, self.gamma
            )
            intercept, slope = _linearize_kernel(low, high, coefficient >= 0, self.gamma)
            plane_bound += coefficient * (
                intercept
                + slope * (4 * (base + total_slope * (inner_total - min_total)) - 1 - reference_sum)
            )
            for word in range(len(self.weights)):
                self.weights[word] += 4 * coefficient * slope * (self.slopes[word] + total_slope)
        if not margin_total:
            return range_bound if inner_total else empty_score
        plane_bound += self.points.bound_margin(ranks, self.weights)
        score = min(range_bound, plane_bound + 1e-12 * (abs(plane_bound) + abs(range_bound)))
        return score if inner_total else max(score, empty_score)


@summing_kernel
def _fit_plane(
    counts: Array, reference: Array, min_total: int, max_total: int, is_upper: bool, slopes: Array
) -> tuple[float, float, float, float]:
    """Return the range of Σ φ, and a plane above Σ φ if `is_upper`, or else below it.

    The result is (low, high, base, total_slope). The plane is base + total_slope · (n −
    `min_total`) plus, for each margin point, its word's entry of the output array `slopes`. It is
    fitted to φ at the four corners of the (c, n) range, then shifted by the residual: the bilinear
    `twist`, and either φ's concavity in c (upper) or its convexity in n (lower). The suffixes
    `_min` and `_max` mark values at n = `min_total` and n = `max_total`.
    """
    low = high = base = total_drop = 0.0
    convexity = (max_total - min_total) / (3 * min_total + max_total)
    for word in range(len(reference)):
        frequency = reference[word]
        inner_count = float(counts[0, word])
        margin_count = float(counts[1, word])
        value_min, slope_min, gap_min = _compute_secant(
            frequency, inner_count, margin_count, min_total
        )
        value_max, slope_max, gap_max = _compute_secant(
            frequency, inner_count, margin_count, max_total
        )
        twist = (slope_min - slope_max) * margin_count
        low, high = low + value_max, high + value_min + slope_min * margin_count
        slopes[word], word_drop = (slope_min + slope_max) / 2, value_min - value_max + twist / 2
        residual = abs(twist) / 4 + (
            gap_min if is_upper else convexity * (word_drop + abs(twist) / 2)
        )
        if is_upper and gap_max > gap_min:
            residual += gap_max - gap_min
        base = base + value_min + twist / 4 + (residual if is_upper else -residual)
        total_drop = total_drop + word_drop
    return low, high, base, -total_drop / max(max_total - min_total, 1)


@helper
def _compute_secant(
    frequency: float, inner_count: float, margin_count: float, total: int
) -> tuple[float, float, float]:
    """Return φ at c = `inner_count`, its secant slope over the margin, and its gap above that."""
    expected = frequency * total + 1e-100
    low, high = inner_count + expected, inner_count + margin_count + expected
    scale = frequency / (low * high * (low + high))
    slope = scale * expected * (low + high)
    return (
        scale * inner_count * high * (low + high),
        slope,
        scale * expected * margin_count * (margin_count - 1),
    )


@helper
def _apply_kernel(value: float, gamma: float) -> float:
    """Map `value` = −χ² to the kernel: exp(value / `gamma`), or the identity if `gamma` is 0."""
    return math.exp(value / gamma) if gamma else value


@helper
def _linearize_kernel(low: float, high: float, is_upper: bool, gamma: float) -> tuple[float, float]:
    """Return (intercept, slope) of the kernel's secant on [low, high], or of its mid tangent.

    The kernel is convex, so the secant (`is_upper`) lies above it and the tangent below.
    """
    if not gamma:
        return 0.0, 1.0
    anchor = low if is_upper else (low + high) / 2
    slope = math.exp(anchor / gamma) / gamma
    if is_upper and high > low:
        slope = (math.exp(high / gamma) - math.exp(low / gamma)) / (high - low)
    return math.exp(anchor / gamma) - slope * anchor, slope
