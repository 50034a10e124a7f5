"""The settings of the `pooled` family."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta, field, structs

from esslocal.box_ops import box_area
from esslocal.detectors.classical import settings
from esslocal.samples import Sample
from esslocal.settings import Few, Fraction, Length, Step

_TARGET_CELLS_PER_OBJECT = 2.5
"""The median object's side after zooming. More separate neighbours better, and are slower."""


class Localizer(settings.Localizer, frozen=True):
    learner: Literal["dense"] = "dense"
    """The learner. Any other value selects the `words` family."""
    window: Few = 1
    """The side of the dense classifier's input window, in grid cells."""


class Search(settings.Search, frozen=True):
    grid_size: Annotated[int, Meta(ge=1, le=256)] = field(default=32, name="lattice")
    """The number of cells along the long side of the grid that the dense classifier scores."""
    thresholds: Annotated[tuple[Fraction, ...], Meta(max_length=32), Step.SEARCH] = ()
    """The fractions of a probability map's maximum that are subtracted from it, each for one
    proposal search."""
    tiles: Annotated[tuple[Few, ...], Meta(max_length=8), Step.SEARCH] = ()
    """The tilings in which each map is also searched. A value n gives square tiles of 1/n of the
    long side."""
    max_proposals: Annotated[Length, Step.SEARCH] = field(default=300, name="candidates")
    """The maximum number of proposals kept from the threshold and tile searches."""
    peaks: bool = False
    """Whether to also propose a box around each local maximum of a map, and lift the limit of 100
    detections per image."""
    max_zoom: Annotated[float, Meta(ge=1, le=8)] = field(default=1, name="zoom")
    """The maximum factor by which `search.lattice` grows for small objects. `data.longest` grows
    by half that factor."""


class Ranker(settings.Ranker, frozen=True):
    by: Literal["box", "network"] = "network"
    """The source of a box's score: the search (`box`) or the refiner (`network`)."""


class PooledConfig(settings.ClassicalConfig, frozen=True, kw_only=True):
    localizer: Annotated[Localizer, Step.TRAIN] = Localizer()
    dense: Annotated[settings.MlpConfig, Step.TRAIN] = settings.MlpConfig()
    search: Annotated[Search, Step.TRAIN] = Search()
    ranker: Annotated[Ranker, Step.SEARCH] = Ranker()

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.search.tiles or self.search.peaks) and not self.search.thresholds:
            raise ValueError("search.tiles and search.peaks need a non-empty search.thresholds")
        if self.search.thresholds and (not self.has_refiner or self.localizer.prior):
            raise ValueError(
                "search.thresholds needs ranker.by = network and localizer.prior = 0; "
                f"got {self.ranker.by} and {self.localizer.prior:g}"
            )

    def adapt_to_object_size(self, samples: Sequence[Sample]) -> Self:
        relative_sides = [
            np.sqrt(box_area(sample.boxes[~sample.difficult])) / max(sample.size)
            for sample in samples
        ]
        median_cells = float(np.median(np.concatenate(relative_sides))) * self.search.grid_size
        ideal_zoom = max(_TARGET_CELLS_PER_OBJECT / median_cells, 1)
        # Round to a power of √2, so that a new image rarely changes the zoom and thus all features.
        zoom = min(2 ** (round(2 * math.log2(ideal_zoom)) / 2), self.search.max_zoom)
        max_side = min(round(self.data.max_side * max(zoom / 2, 1)), 4096)
        while any(
            feature.count_grid_points(max_side) > settings.MAX_POINTS_PER_IMAGE
            for feature in self.features.values()
        ):
            max_side -= 1
        grid_size = min(round(self.search.grid_size * zoom), 256)
        search = structs.replace(self.search, grid_size=grid_size, max_zoom=1)
        data = structs.replace(self.data, max_side=max_side)
        return structs.replace(self, search=search, data=data)

    def count_mlp_inputs(self, pooled_lengths: Sequence[int]) -> dict[str, int]:
        input_size = sum(
            (5 if feature.encoding == "vectors" else 1) * length  # With the 4 adjacent windows.
            for feature, length in zip(self.features.values(), pooled_lengths, strict=True)
        )
        return super().count_mlp_inputs(pooled_lengths) | {"dense": input_size}
