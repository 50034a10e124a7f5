"""The `words` detector, which applies each class's learned weights to an image's visual words."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from esslocal.detectors.classical import box_prior, codebooks
from esslocal.detectors.classical.detector import ArrayShapes, ClassicalDetector
from esslocal.detectors.classical.search_grid import concatenate_words, count_vocabulary
from esslocal.detectors.classical.words import context, linear, patterns
from esslocal.detectors.classical.words.qualities import (
    build_word_quality,
    compute_word_evidence,
    deduplicate_words,
)
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.interface import Run
from esslocal.features.encoding import ImageFeatures
from esslocal.samples import Sample
from esslocal.search import Found, Quality
from esslocal.search.qualities.linear import count_pyramid_cells
from esslocal.utils.types import Array, Arrays


class WordsDetector(ClassicalDetector[WordsConfig]):
    def prepare(self, samples: Sequence[Sample], run: Run) -> Sequence[Sample]:
        """Cache the descriptors, and the words, which all models with these codebooks share."""
        samples = super().prepare(samples, run)
        return codebooks.cache_test_encodings(samples, self.config, self.parameters, run)

    def build_qualities(self, features: ImageFeatures, labels: Sequence[int]) -> Iterable[Quality]:
        settings, is_structured = (
            self.config.structured,
            self.config.localizer.learner == "structured",
        )
        deduplication_grid = settings.deduplication_grid if is_structured else 0
        words = deduplicate_words(features, self.create_grid(features), deduplication_grid)
        return (
            build_word_quality(words, self.parameters[f"class-{label}"], settings.theta)
            for label in labels
        )

    def score_boxes(
        self, features: ImageFeatures, results_by_class: list[list[Found]]
    ) -> Iterator[float]:
        scaling = self.config.localizer.scaling
        word_ids, frequencies = linear.compute_histogram(concatenate_words(features), scaling)
        global_contexts = self._list_global_contexts()
        similarities = context.compute_global_similarities(global_contexts, features)
        for label, results in enumerate(results_by_class):
            weights = self.parameters[f"class-{label}"]
            for rank, result in enumerate(results):
                if self.config.ranker.by == "box":
                    score = result.score + float(weights.get("bias", 0))
                    if global_contexts:
                        score += float(np.sum(weights["scene"] * similarities))
                    yield score
                else:  # A later box scores below the first by the log of their qualities' ratio.
                    svm = weights["image"]
                    score = float(np.sum(svm[word_ids] * frequencies) + svm[-1])
                    ratio = result.score / max(results[0].score, result.score) if rank else 1
                    yield score + math.log(ratio)

    def compute_evidence(
        self, features: ImageFeatures, labels: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        words, vocabulary_size = concatenate_words(features), count_vocabulary(features)
        weights = [
            compute_word_evidence(self.parameters[f"class-{label}"], vocabulary_size)[words]
            for label in labels
        ]
        return np.vstack([encoding.xy for encoding in features.encodings]), weights

    def get_localizer_shapes(self, mlp_input_sizes: dict[str, int]) -> ArrayShapes:
        word_counts = [
            len(self.parameters[f"codebook-{name}"]["centres"]) for name in self.config.features
        ]
        landmark_counts = [kernel["landmarks"].shape[1] for kernel in self._list_global_contexts()]
        shapes = ArrayShapes()
        for index, landmark_count in enumerate(landmark_counts):
            shapes[f"scene-{index}.landmarks"] = word_counts[index], landmark_count
            shapes[f"scene-{index}.gamma"] = ()
        for group in (f"class-{label}" for label in range(len(self.classes))):
            class_shapes = self._get_class_shapes(
                self.parameters[group], sum(word_counts), sum(landmark_counts)
            )
            shapes |= {f"{group}.{name}": shape for name, shape in class_shapes.items()}
        return shapes

    def _get_class_shapes(
        self, weights: Arrays, vocabulary_size: int, landmark_count: int
    ) -> ArrayShapes:
        """Return the expected shapes of one class's `weights`, and validate any patterns."""
        cell_count = count_pyramid_cells(self.config.structured.levels)
        shapes: ArrayShapes = {"cells": (cell_count, vocabulary_size)}
        if "patterns" in weights:
            patterns.validate_patterns(weights["patterns"], vocabulary_size)
            shapes = {"patterns": (len(weights["votes"]), patterns.ROW_LENGTH)}
        elif "references" in weights:
            shapes = shapes if "cells" in weights else {}
            shapes |= {"references": (len(weights["coefficients"]), vocabulary_size), "gamma": ()}
        if self.config.structured.has_context or "ring" in weights:
            shapes |= {"ring": (vocabulary_size,), "scene": (landmark_count,), "bias": ()}
        if "sides" in weights:
            shapes |= {"sides": (4, vocabulary_size), "width": ()}
        if "power" in weights:
            shapes["power"] = ()
        if "prior" in weights:
            shapes["prior"] = box_prior.PRIOR_SHAPE
        if self.config.ranker.by == "image":
            shapes["image"] = (vocabulary_size + 1,)
        return shapes

    def _list_global_contexts(self) -> list[Arrays]:
        """List each feature type's global context kernel; none without context."""
        count = len(self.config.features) if self.config.structured.has_context else 0
        return [self.parameters[f"scene-{index}"] for index in range(count)]
