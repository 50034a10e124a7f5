"""Localization as a structured prediction problem, with the talk's joint kernels.

A label is a box of grid cells, or `NO_OBJECT`, whose features are all zero. Each feature type has a
restriction kernel (linear, one per pyramid level) and, with context, linear kernels on the box's
surroundings and a χ² kernel on the whole image. An image's target is its largest object.
"""

import enum
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from esslocal.box_ops import box_area, box_iou
from esslocal.detectors.classical import box_prior
from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.search_grid import SearchGrid, compute_word_offsets
from esslocal.detectors.classical.words import kernels
from esslocal.detectors.classical.words.layout import BoxTable, RegionLayout, build_box_table
from esslocal.detectors.classical.words.qualities import build_word_quality, deduplicate_words
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.classical.words.solver import Label
from esslocal.search import Budget, OverlapLoss, Words, maximise
from esslocal.utils.types import Array, Arrays, Size

NO_OBJECT = (0, 0, 0, 0)
_MAX_BOX_LANDMARKS = 32
"""More approximate the χ² restriction kernel better, and slow each bound proportionally."""
_MAX_EXHAUSTIVE_GRID_SIZE = 32
"""The finest grid on which training scores every box. Above it, branch and bound is faster."""
_MAX_NORMALIZATION_IMAGES = 200
"""The positive images on which the kernels' scales are estimated."""
_FREQUENCY_SMOOTHING = 10.0
"""The pseudocount added to each word's frequency. Lower gives the rarest words more weight."""
_BIAS_VARIANCE = 4.0
_PRIOR_VARIANCE = 0.05
"""The σ², per pyramid level, of the bias and of the prior's weights. Higher regularizes less."""


class KernelKind(enum.IntEnum):
    """The index of a kind of kernel in `structured.weights`."""

    RESTRICTION = 0
    LOCAL_CONTEXT = 1
    GLOBAL_CONTEXT = 2


class _TrainingImage(NamedTuple):
    counts: Any
    """The sparse (cells, words) counts."""
    counts_by_word: Any
    """The transpose of `counts`, which shares its memory."""
    table: BoxTable
    gt_boxes: Array
    """The ground-truth boxes, in cells."""
    target: Label
    global_features: Array
    """The whole image's features under the global context kernels."""


class _Blocks(NamedTuple):
    """Views of the blocks of a feature or weight vector."""

    words: Array
    """(words, regions), for the linear kernels."""
    chi2: Array
    """For the χ² restriction kernel."""
    global_context: Array
    prior: Array
    bias: Array


class LocalizationProblem:
    """The `solver.Problem` of the class `label`: its features, loss and inference.

    `global_contexts` has each feature type's `fit_global_context` for the `examples`, or is empty.
    """

    def __init__(
        self,
        examples: Sequence[EncodedSample],
        label: int,
        config: WordsConfig,
        global_contexts: Sequence[Arrays],
    ) -> None:
        self.settings = settings = config.structured
        self.layout = RegionLayout.from_settings(settings)
        word_offsets = compute_word_offsets(examples[0].load_features())
        self.vocabulary_size, self.region_count = word_offsets[-1], len(self.layout.regions)
        embedded = np.hstack(
            [np.empty((len(examples), 0)), *(kernel["embedded"] for kernel in global_contexts)]
        )
        self.images = [
            self._build_image(example, label, global_features)
            for example, global_features in zip(examples, embedded.astype(np.float32), strict=True)
            if example.is_positive(label) or example.is_negative(label)
        ]
        self.is_positive = np.array([image.target != NO_OBJECT for image in self.images])
        self.costs = config.localizer.C * np.where(self.is_positive, settings.positive_weight, 1.0)
        self.chi2_kernel = self._fit_chi2_kernel() if settings.restriction == "chi2" else {}
        self.prior_moments = (
            box_prior.fit_moments(examples, label) if settings.prior else np.empty(0)
        )
        self._geometry_by_size: dict[Size, tuple[Array, Array, Array]] = {}
        block_lengths = [
            self.vocabulary_size * self.region_count,
            self.chi2_kernel["projection"].shape[1] if self.chi2_kernel else 0,
            embedded.shape[1],
            len(self.prior_moments) // 2,
            1,
        ]
        offsets = np.cumsum([0, *block_lengths]).tolist()
        self._block_slices, self.dimension = (
            [slice(*pair) for pair in pairwise(offsets)],
            offsets[-1],
        )
        self.kernel_indices, self.kernel_kinds = self._index_kernels(
            np.diff(word_offsets), global_contexts
        )
        self.variances = self._compute_variances()

    def get_target(self, example: int) -> Label:
        return self.images[example].target

    def compute_loss(self, example: int, label: Label) -> float:
        if label == self.get_target(example):
            return 0.0
        return float(1 - box_iou(np.array([label]), self.images[example].gt_boxes).max(initial=0))

    def compute_features(self, example: int, mixture: Mapping[Label, float]) -> Array:
        image, features = self.images[example], np.zeros(self.dimension, np.float32)
        mixture = {label: weight for label, weight in mixture.items() if label != NO_OBJECT}
        if not mixture:
            return features
        boxes, coefficients = np.array([*mixture]), np.array([*mixture.values()], np.float32)
        area_factors, prior_features = self._compute_geometry(boxes, image.table.size)
        blocks = self._split_blocks(features)
        masks = image.table.sum_region_masks(boxes, coefficients * area_factors)
        blocks.words[:] = image.counts_by_word @ masks
        for label, coefficient in mixture.items() if self.chi2_kernel else ():
            histogram = _count_words_in_box(image, label)
            blocks.chi2[:] += coefficient * kernels.embed_histogram(self.chi2_kernel, histogram)
        blocks.bias[:] = coefficients.sum()
        blocks.global_context[:] = blocks.bias * image.global_features
        blocks.prior[:] = coefficients @ prior_features
        return features

    def find_most_violated(self, example: int, weights: Array) -> Label:
        is_positive = bool(self.is_positive[example])
        box, score = self.find_best_box(example, weights, with_loss=is_positive)
        return box if score > (1 if is_positive else -1) else NO_OBJECT

    def find_best_box(
        self, example: int, weights: Array, with_loss: bool = False
    ) -> tuple[Label, float]:
        """Return the box of highest score, or score plus 1 − IoU `with_loss`, and that value."""
        image, blocks = self.images[example], self._split_blocks(weights)
        constant = float(blocks.bias[0] + blocks.global_context @ image.global_features)
        if self.chi2_kernel or self.settings.grid_size > _MAX_EXHAUSTIVE_GRID_SIZE:
            named_weights = self.unpack_weights(weights)
            quality = build_word_quality(_expand_counts(image), named_weights, self.settings.theta)
            if self.settings.prior:
                quality += box_prior.build_prior_quality(named_weights["prior"], image.table.size)
            if with_loss:
                quality += OverlapLoss(image.gt_boxes)
            result = maximise(quality, Budget(steps=self.settings.max_search_steps))
            return result.box, result.score + constant
        boxes, area_factors, prior_features = self._get_grid_geometry(image.table)
        scores = image.table.sum_scores(image.counts @ blocks.words) * area_factors
        prior_scores = prior_features.reshape(scores.size, -1) @ np.maximum(blocks.prior, 0)
        scores = scores.ravel() + prior_scores
        if with_loss:
            scores += 1 - image.table.compute_max_iou(image.gt_boxes).ravel()
        index = scores.argmax()
        return tuple(boxes.reshape(-1, 4)[index].tolist()), float(scores[index]) + constant

    def unpack_weights(self, weights: Array) -> Arrays:
        """Convert a weight vector to the named arrays that `build_word_quality` takes.

        `scene`, the weights of the global context, still applies to the embedded features.
        """
        settings, ring = self.settings, self.layout.ring_slice
        blocks = self._split_blocks(weights.astype(float))
        arrays, by_region = {"bias": blocks.bias.reshape(())}, np.ascontiguousarray(blocks.words.T)
        if kernel := self.chi2_kernel:
            arrays["references"], arrays["gamma"] = kernel["landmarks"].T, kernel["gamma"]
            arrays["coefficients"] = kernel["projection"] @ blocks.chi2
        first_linear_region = 1 if kernel else 0
        if ring.start > first_linear_region:
            arrays["cells"] = by_region[: ring.start]
        if settings.has_context:
            arrays |= {"ring": by_region[ring.start], "scene": blocks.global_context}
        if len(by_region) > ring.stop:
            arrays |= {"sides": by_region[ring.stop :], "width": np.array(settings.strip_width)}
        if settings.area_exponent and len(by_region) > first_linear_region:
            arrays["power"] = np.array(settings.area_exponent)
        if settings.prior:
            arrays["prior"] = box_prior.apply_penalty_weights(self.prior_moments, blocks.prior)
        return arrays

    def _build_image(
        self, example: EncodedSample, label: int, global_features: Array
    ) -> _TrainingImage:
        from scipy.sparse import csr_array

        features = example.load_features()
        grid = SearchGrid.from_image_size(features.size, self.settings.grid_size)
        words = deduplicate_words(features, grid, self.settings.deduplication_grid)
        indices = np.array([words.y * grid.size[0] + words.x, words.words], np.int32)
        shape = np.prod(grid.size), self.vocabulary_size
        counts = csr_array((np.ones(len(words.x), np.float32), tuple(indices)), shape)
        boxes = example.get_boxes(label, skip_difficult=True)
        target = (
            grid.to_cells(boxes)[box_area(boxes).argmax()].tolist() if len(boxes) else NO_OBJECT
        )
        table, gt_boxes = (
            build_box_table(self.layout, grid.size),
            grid.to_cells(example.get_boxes(label)),
        )
        return _TrainingImage(counts, counts.T, table, gt_boxes, tuple(target), global_features)

    def _fit_chi2_kernel(self) -> Arrays:
        """Fit the feature map to the target boxes with the most words, and some whole images."""
        box_histograms = [
            _count_words_in_box(image, image.target)
            for image in self.images
            if image.target != NO_OBJECT
        ]
        box_histograms.sort(key=np.sum, reverse=True)
        image_histograms = [
            image.counts.sum(axis=0) for image in self.images[: _MAX_BOX_LANDMARKS // 3]
        ]
        landmarks = box_histograms[: _MAX_BOX_LANDMARKS - len(image_histograms)] + image_histograms
        return kernels.fit_feature_map(np.array([counts for counts in landmarks if counts.any()]))

    def _split_blocks(self, vector: Array) -> _Blocks:
        words, *other_blocks = (vector[block] for block in self._block_slices)
        return _Blocks(words.reshape(self.vocabulary_size, self.region_count), *other_blocks)

    def _index_kernels(
        self, word_counts: Array, global_contexts: Sequence[Arrays]
    ) -> tuple[Array, Array]:
        """Return each feature's kernel index, and each kernel's kind.

        `word_counts` is the vocabulary size of each feature type. The bias and the prior belong to
        the first kernel.
        """
        groups, type_count = self.layout.regions_by_kernel, len(word_counts)
        blocks = self._split_blocks(kernel_indices := np.zeros(self.dimension, np.int64))
        type_by_word = np.repeat(np.arange(type_count), word_counts)
        group_by_region = np.repeat(range(len(groups)), [*map(len, groups)])
        blocks.words[:] = group_by_region * type_count + type_by_word[:, None]
        ranks = [kernel["embedded"].shape[1] for kernel in global_contexts]
        blocks.global_context[:] = blocks.words.max() + 1 + np.repeat(np.arange(len(ranks)), ranks)
        level_count = self.layout.level_count
        groups_per_kind = level_count, len(groups) - level_count, bool(global_contexts)
        return kernel_indices, np.repeat([*KernelKind], np.multiply(groups_per_kind, type_count))

    def _compute_variances(self) -> Array:
        """Return each feature's σ²: inverse word frequency, normalized per kind of kernel.

        On the target boxes, each kind has a mean squared norm of 1 per feature type and pyramid
        level, which its kernels share equally.
        """
        blocks = self._split_blocks(variances := np.zeros(self.dimension))
        frequencies = sum(
            np.bincount(image.counts.indices, image.counts.data, self.vocabulary_size)
            for image in self.images
        )
        inverse_frequencies = 1 / (np.reshape(frequencies, (-1, 1)) + _FREQUENCY_SMOOTHING)
        blocks.words[:, bool(self.chi2_kernel) :] = inverse_frequencies
        blocks.chi2[:], blocks.global_context[:] = 1, 1
        positives = np.flatnonzero(self.is_positive)[:_MAX_NORMALIZATION_IMAGES].tolist()
        mean_squares = sum(
            self.compute_features(index, {self.get_target(index): 1}) ** 2 for index in positives
        ) / len(positives)
        squared_norms = np.bincount(self.kernel_indices, variances * mean_squares)
        kinds = self.kernel_kinds
        divisors = np.bincount(kinds)[kinds] * self.settings.levels
        divisors = divisors / np.sum(kinds == KernelKind.RESTRICTION)
        divisors = np.where(squared_norms > 0, squared_norms, np.inf) * divisors
        variances /= divisors[self.kernel_indices]
        blocks.prior[:], blocks.bias[:] = _PRIOR_VARIANCE, _BIAS_VARIANCE
        return variances.astype(np.float32) * self.settings.levels

    def _get_grid_geometry(self, table: BoxTable) -> tuple[Array, Array, Array]:
        """Return every box of `table` with its `_compute_geometry`, cached per grid size."""
        if table.size not in self._geometry_by_size:
            boxes = table.enumerate_boxes()
            self._geometry_by_size[table.size] = boxes, *self._compute_geometry(boxes, table.size)
        return self._geometry_by_size[table.size]

    def _compute_geometry(self, boxes: Array, size: Size) -> tuple[Array, Array]:
        """Return the factor on each box's word counts, and its features under the prior."""
        area_factors = (box_area(boxes) / (size[0] * size[1])) ** -self.settings.area_exponent
        penalties = np.empty((*area_factors.shape, 0))
        if self.settings.prior:
            penalties = box_prior.compute_penalties(self.prior_moments, boxes, size)
        return area_factors.astype(np.float32), -penalties.astype(np.float32)


def _expand_counts(image: _TrainingImage) -> Words:
    """Convert the sparse counts back to one point per occurrence."""
    entries, repeats = image.counts.tocoo(), image.counts.data.astype(int)
    y, x = np.divmod(entries.row.repeat(repeats), image.table.size[0])
    return Words(x, y, entries.col.repeat(repeats), image.table.size)


def _count_words_in_box(image: _TrainingImage, box: Label) -> Array:
    mask = image.table.sum_region_masks(np.array([box]), np.ones(1))[:, 0]
    return np.asarray(image.counts_by_word @ mask)
