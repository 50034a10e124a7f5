"""Validation of the options of `esslocal search`, and the quality function that they define."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from esslocal import search
from esslocal.formats.search_inputs.ess import read_points, read_weights
from esslocal.formats.search_inputs.maps import read_map, read_stack_length
from esslocal.formats.search_inputs.patterns import read_patterns
from esslocal.search.core.score_maps import Scores, to_dense
from esslocal.search.qualities.histograms import KERNELS
from esslocal.search.qualities.linear import count_pyramid_cells
from esslocal.search.qualities.prior import Normal
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

Numbers = tuple[float, ...]


@dataclass
class QualityOptions:
    """The options that define the quality function. `esslocal search --help` describes each."""

    map_path: Path | None
    points_path: Path | None
    weights_path: Path | None
    size: Size | None
    levels: int
    level_weights: Numbers | None
    score: str
    coefficients: Numbers | None
    gamma: float
    power: float
    base_rate: float
    patterns_path: Path | None
    shape: str
    angles: Numbers | None
    mask_path: Path | None
    ring_path: Path | None
    theta: float
    aspect: Normal | None
    area: Normal | None
    x: Normal | None
    y: Normal | None
    prior_weight: float | None
    min_size: Size | None
    max_size: Size | None
    min_aspect: float | None
    max_aspect: float | None
    gt_boxes: tuple[Numbers, ...]
    map_index: int | None = None
    """The index of the map to search, if `map_path` is a stack."""
    stack_length: int | None = None

    def __post_init__(self) -> None:
        point_inputs = self.points_path, self.size, self.weights_path or self.patterns_path
        needs_words = self.score in ("binary", *KERNELS) or self.levels > 1
        for is_invalid, message in (
            (
                any(point_inputs) if self.map_path else not all(point_inputs),
                "give either MAP.npy, or --points, --size and --weights",
            ),
            (
                needs_words and not self.weights_path,
                "this --score or --levels needs --points and --weights",
            ),
            (
                self.score == "probability" and not self.map_path,
                "--score probability needs MAP.npy",
            ),
            (
                self._is_pyramid and (self.shape, self.score) != ("box", "sum"),
                "--levels and --level-weights need --shape box and --score sum",
            ),
            (
                self.shape != "box" and self.score not in ("sum", "probability"),
                f"--shape {self.shape} needs --score sum or probability",
            ),
            (
                self.shape != "box" and not self._has_scores,
                f"--shape {self.shape} needs MAP.npy or --weights",
            ),
            (self.shape == "mask" and not self.mask_path, "--shape mask needs --mask"),
            (self.mask_path and self.shape != "mask", "--mask needs --shape mask"),
            (self.angles and self.shape != "rotated", "--angles needs --shape rotated"),
            (
                self.coefficients and self.score not in KERNELS,
                "--coefficients needs a histogram --score",
            ),
        ):
            if is_invalid:
                raise click.UsageError(message)

    @property
    def input_path(self) -> Path:
        path = self.map_path or self.points_path
        assert path
        return path

    @property
    def input_name(self) -> str:
        """`FILE`, or `FILE[INDEX]` for a map of a stack."""
        return f"{self.input_path}" + f"[{self.map_index}]" * (self.map_index is not None)

    def iter_inputs(self, path: Path) -> Iterator[QualityOptions]:
        """Yield these options for the points or the map in `path`, or for each map of its stack."""
        if not self.map_path:
            yield replace(self, points_path=path)
        elif (length := read_stack_length(path)) is None:
            yield replace(self, map_path=path)
        else:
            for index in range(length):
                yield replace(self, map_path=path, map_index=index, stack_length=length)

    @property
    def _is_pyramid(self) -> bool:
        return self.levels > 1 or bool(self.level_weights)

    @property
    def _has_scores(self) -> bool:
        """False if the points are scored by `--patterns` alone."""
        return bool(self.map_path or self.weights_path)

    @cached_property
    def _words(self) -> search.Words:
        assert self.points_path
        assert self.size
        x, y, words = read_points(self.points_path)
        try:
            return search.Words(x, y, words, self.size)
        except InputError as error:
            raise InputError(f"{self.points_path}: {error}") from None

    @cached_property
    def _weight_blocks(self) -> Array:
        """The weights, with a row per pyramid cell or reference histogram."""
        assert self.weights_path
        weights = read_weights(self.weights_path)
        block_count = len(self.coefficients or ()) or count_pyramid_cells(self.levels)
        if len(weights) % block_count:
            raise InputError(
                f"{self.weights_path}: cannot split {len(weights)} weights into {block_count} "
                "equal blocks"
            )
        return weights.reshape(block_count, -1)

    @cached_property
    def _scores(self) -> Scores:
        """The additive scores: the map, its log-likelihood ratios, or the weighted points."""
        if not self.map_path:
            return self._words.weighted(self._weight_blocks[0])
        score_map = read_map(self.map_path, self.map_index)
        if self.score == "probability":
            return search.Likelihood(score_map, self.base_rate).scores
        return score_map

    def build_quality(self) -> search.Quality:
        """Return the sum of the main score and any patterns, context ring, prior and loss."""
        terms = [self._build_main_term()] if self._has_scores else []
        if self.patterns_path:
            patterns = _load_patterns(self.patterns_path)
            terms.append(search.Patterns(self._words, patterns))
        if self.ring_path:
            ring_scores = (
                self._read_ring_map(self.ring_path)
                if self.map_path
                else self._words.weighted(read_weights(self.ring_path))
            )
            terms.append(search.Ring(ring_scores, self.theta))
        if prior_arguments := self._get_prior_arguments():
            terms.append(search.Prior(**prior_arguments))
        if self.gt_boxes:
            terms.append(search.OverlapLoss(self.gt_boxes))
        return sum(terms[1:], terms[0])

    def _read_ring_map(self, path: Path) -> Array:
        """Read one context map for all inputs, or this input's from a stack of the same length."""
        if (length := read_stack_length(path)) is None:
            return read_map(path)
        if length != self.stack_length:
            raise InputError(
                f"{path}: has {length} maps, but {self.map_path} has {self.stack_length or 1}; "
                "--ring needs one 2-D map, or a stack of the same length"
            )
        return read_map(path, self.map_index)

    def _get_prior_arguments(self) -> dict[str, Any]:
        """Return the arguments of `search.Prior` that were given."""
        names = "aspect", "area", "x", "y", "min_size", "max_size", "min_aspect", "max_aspect"
        arguments = {name: getattr(self, name) for name in names} | {"weight": self.prior_weight}
        return {name: value for name, value in arguments.items() if value is not None}

    def _build_main_term(self) -> search.Quality:
        if self.score in KERNELS:
            return search.Histogram(
                self._words, self._weight_blocks, self.score, self.coefficients, self.gamma
            )
        if self.score == "binary":
            return search.BinaryHistogram(self._words, self._weight_blocks[0])
        if self.score == "density":
            return search.Density(self._scores, self.power)
        if self._is_pyramid:
            cell_scores = (
                [self._words.weighted(weights) for weights in self._weight_blocks]
                if self.weights_path
                else [self._scores]
            )
            return search.Pyramid(cell_scores, self.level_weights)
        if self.mask_path:
            return search.Mask(self._scores, read_map(self.mask_path))
        if self.angles:
            return search.Rotated(self._scores, self.angles)
        quality_by_shape = {
            "box": search.Sum,
            "circle": search.Circle,
            "ellipse": search.Ellipse,
            "rotated": search.Rotated,
        }
        return quality_by_shape[self.shape](self._scores)

    def to_score_map(self) -> Array:
        """Return the (height, width) map on which results are drawn; unweighted points score 1."""
        if self._has_scores:
            return to_dense(self._scores)
        words = self._words
        return to_dense(search.Points(words.x, words.y, np.ones(len(words.x)), words.size))


def _load_patterns(path: Path) -> list[search.Pattern]:
    return [
        search.Pattern(
            pattern.words,
            pattern.weight,
            [search.Relation(*msgspec.structs.astuple(relation)) for relation in pattern.relations],
        )
        for pattern in read_patterns(path)
    ]
