"""Linear classifiers of word histograms (§3, §6.1): one weight per word, which the search sums."""

import warnings
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.search_grid import (
    SearchGrid,
    concatenate_words,
    count_vocabulary,
    mask_points_in_box,
)
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.interface import Journal
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays

SparseHistogram = tuple[Array, Array]
"""The distinct words of a region, and their counts."""
_MAX_ITERATIONS = 10_000
"""The solvers' limit. More converge for a higher C, and take longer to give up."""


def fit_localizer(
    examples: Sequence[EncodedSample], label: int, config: WordsConfig, journal: Journal
) -> Arrays:
    """Train the inside of the class's boxes against the rest of the positive images.

    Returns the (1, words) weights as `cells`.
    """
    settings, vocabulary_size = config.localizer, count_vocabulary(examples[0].load_features())
    positives, negatives = _collect_region_histograms(examples, label)
    negatives = negatives or _collect_image_histograms(examples, label)[1]
    if settings.learner == "naive-bayes":
        matrix, is_positive = _build_matrix(positives, negatives, vocabulary_size, "none")
        inside, outside = matrix[is_positive].sum(axis=0) + 1, matrix[~is_positive].sum(axis=0) + 1
        weights = np.log(inside / inside.sum()) - np.log(outside / outside.sum())
    else:
        matrix, is_positive = _build_matrix(positives, negatives, vocabulary_size, settings.scaling)
        weights, bias = fit_classifier(matrix, is_positive, settings.learner, settings.C, journal)
        if settings.fold_bias and settings.scaling == "l1":  # As Σh = 1, w·h + b = (w + b)·h.
            weights = weights + bias
    return {"cells": weights[None] + settings.offset * weights.std()}


def fit_ranker(
    examples: Sequence[EncodedSample], label: int, config: WordsConfig, journal: Journal
) -> Arrays:
    """Train an SVM on positive against negative images or, without any, against backgrounds.

    Returns the word weights followed by the bias, as `image`.
    """
    positives, negatives = _collect_image_histograms(examples, label)
    negatives = negatives or _collect_region_histograms(examples, label)[1]
    vocabulary_size, scaling = (
        count_vocabulary(examples[0].load_features()),
        config.localizer.scaling,
    )
    matrix, is_positive = _build_matrix(positives, negatives, vocabulary_size, scaling)
    weights, bias = fit_classifier(matrix, is_positive, "svm", config.ranker.C, journal)
    return {"image": np.append(weights, bias)}


def compute_histogram(words: Array, scaling: str) -> SparseHistogram:
    """Return the distinct `words`, and their counts normalized by the norm `scaling`."""
    word_ids, counts = _count_words(words)
    return word_ids, _normalize_counts(counts, scaling)


def fit_classifier(
    matrix: Any, is_positive: Array, learner: str, cost: float, journal: Journal
) -> tuple[Array, float]:
    """Return the weights and bias that minimize ½‖w‖² + `cost` · Σ loss over the rows of `matrix`.

    The loss is the hinge for the `learner` `svm`, and otherwise logistic. The solvers treat the
    bias as a feature of value 1, next to which an L1-normalized histogram is so short that they
    stall. They therefore get an equivalent problem whose rows have a median norm of 1.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    median_norm = float(np.median(matrix.power(2).sum(axis=1))) ** 0.5
    cost *= median_norm**2
    if learner == "svm":
        classifier = LinearSVC(C=cost, loss="hinge", dual=True, tol=0.01, random_state=0)
    else:
        classifier = LogisticRegression(alpha=1 / cost, solver="newton-cg", tol=1e-7)
    classifier.set_params(max_iter=_MAX_ITERATIONS)
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ThreadPool(1) as pool,
    ):
        # liblinear does not check for Ctrl-C, but the main thread does while it waits.
        pool.apply(classifier.fit, (matrix / median_norm, is_positive))
    if np.max(classifier.n_iter_) >= _MAX_ITERATIONS:
        journal.say(
            f"the {learner} solver did not converge in {_MAX_ITERATIONS:,} iterations; lower C"
        )
    return classifier.coef_[0] / median_norm, float(classifier.intercept_[0])


def _count_words(words: Array) -> SparseHistogram:
    counts = np.bincount(words)
    word_ids = np.flatnonzero(counts > 0).astype(np.int32)
    return word_ids, counts[word_ids].astype(np.int32)


def _normalize_counts(counts: Array, scaling: str) -> Array:
    return counts / (1.0 if scaling == "none" else np.linalg.norm(counts, int(scaling[1])))


def _collect_region_histograms(
    examples: Sequence[EncodedSample], label: int
) -> tuple[list[SparseHistogram], list[SparseHistogram]]:
    """Return the histograms of the class's boxes, and of the rest of each positive image."""
    positives: list[SparseHistogram] = []
    negatives: list[SparseHistogram] = []
    for example in examples:
        if not example.is_positive(label):
            continue
        features = example.load_features()
        points = SearchGrid.from_image_size(features.size).locate_words(features)
        for box in example.get_boxes(label, skip_difficult=True):
            if len(words := points.words[mask_points_in_box(points, box)]):
                positives.append(_count_words(words))
        masks = [mask_points_in_box(points, box) for box in example.get_boxes(label)]
        if not (is_covered := np.any(masks, axis=0)).all():
            negatives.append(_count_words(points.words[~is_covered]))
    return positives, negatives


def _collect_image_histograms(
    examples: Sequence[EncodedSample], label: int
) -> tuple[list[SparseHistogram], list[SparseHistogram]]:
    """Return the histograms of the positive images, and those of the negative images."""
    positives: list[SparseHistogram] = []
    negatives: list[SparseHistogram] = []
    for example in examples:
        is_positive = example.is_positive(label)
        if not (is_positive or example.is_negative(label)):
            continue
        if len(words := concatenate_words(example.load_features())):
            (positives if is_positive else negatives).append(_count_words(words))
    return positives, negatives


def _build_matrix(
    positives: list[SparseHistogram],
    negatives: list[SparseHistogram],
    vocabulary_size: int,
    scaling: str,
) -> tuple[Any, Array]:
    """Return a CSR matrix with a row per histogram, and a mask of the positive rows."""
    from scipy.sparse import csr_array

    if not (positives and negatives):
        raise InputError(
            "it has no features inside its boxes, or none outside them; add images, or exclude "
            "the class with --classes"
        )
    word_ids, counts = zip(*positives, *negatives, strict=True)
    values = np.concatenate([_normalize_counts(row_counts, scaling) for row_counts in counts])
    row_starts = np.cumsum([0, *map(len, word_ids)], dtype=np.int32)
    shape = len(word_ids), vocabulary_size
    matrix = csr_array((values, np.concatenate(word_ids), row_starts), shape)
    return matrix, np.arange(len(word_ids)) < len(positives)
