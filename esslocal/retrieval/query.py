"""Runs one class's query on an index: from the examples' embeddings to boxes in pixels."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from esslocal.box_ops import box_area, clip_boxes_to_image, round_boxes, scale_boxes
from esslocal.boxes import Detections
from esslocal.retrieval.box_refinement import SMALL_BOX_AREA, refine_by_colour, refine_by_component
from esslocal.retrieval.index import Index
from esslocal.retrieval.lda import BackgroundModel, RegionEmbedding
from esslocal.retrieval.quantization import compute_score_map, dequantize_features
from esslocal.retrieval.ranking import Hit, SearchFunction, find_top_hits
from esslocal.retrieval.size_prior import SizePrior
from esslocal.utils.types import Array

_QUERY_EXPANSION_COUNT = 5
"""The top hits, one per image, that join the examples. More are stabler, and more often wrong."""
_MAX_PIXELS_PER_PATCH = 64
"""The highest resolution at which an image is decoded for box refinement."""


class Query(NamedTuple):
    """The examples of one class."""

    label: str
    positives: list[RegionEmbedding]
    negatives: list[RegionEmbedding]
    relative_sides: list[Array]
    """Each positive's (width, height), over the square root of its image's area."""


def run_query(
    query: Query,
    index: Index,
    background: BackgroundModel,
    max_detections: int,
    search: SearchFunction = find_top_hits,
) -> Detections:
    """Return the best boxes by descending score, each with its image's path.

    `search` runs twice. The first pass is for query expansion: its top hits together count as one
    more example, which averages out the pose and the scene of the given ones.
    """
    prior = SizePrior(query.relative_sides)

    def compute_score_maps(positives: Sequence[RegionEmbedding]) -> list[Array]:
        positive = RegionEmbedding.compute_mean(positives)
        weights, bias = background.fit_discriminant(positive, query.negatives)
        return [compute_score_map(load_arrays(), weights, bias) for load_arrays in index.stored]

    score_maps = compute_score_maps(query.positives)
    if initial_hits := search(score_maps, prior.get_size_weights, _QUERY_EXPANSION_COUNT, 1):
        embeddings = [
            background.embed_region(
                partial(dequantize_features, index.stored[image_index]()),
                score_maps[image_index].shape,
                np.array(box),
            )
            for _, image_index, box in initial_hits
        ]
        # For a rare class, some of these hits are false positives with far lower scores.
        expansion = RegionEmbedding.compute_mean(embeddings, [hit.score**2 for hit in initial_hits])
        score_maps = compute_score_maps([*query.positives, expansion])
    hits = search(score_maps, prior.get_size_weights, max_detections, max_detections)
    return Detections.of(
        query.label,
        [round(hit.score, 6) for hit in hits],
        _refine_hits(hits, score_maps, prior, index),
        [index.samples[hit.image_index].id for hit in hits],
    )


def _refine_hits(
    hits: Sequence[Hit], score_maps: Sequence[Array], prior: SizePrior, index: Index
) -> Array:
    """Return the refined boxes in pixels. An image is decoded once, and only for a small box."""

    @lru_cache(maxsize=1)
    def read_pixels(image_index: int) -> Array:
        max_side = _MAX_PIXELS_PER_PATCH * max(score_maps[image_index].shape)
        return index.samples[image_index].pixels(max_side)

    boxes = np.empty((len(hits), 4))
    for row, hit in sorted(enumerate(hits), key=lambda item: item[1].image_index):
        scores, image_size = score_maps[hit.image_index], index.samples[hit.image_index].size
        grid_size = scores.shape[::-1]
        box = prior.deblur_box(refine_by_component(np.array(hit.box), scores), scores.shape)
        box = clip_boxes_to_image(box, grid_size)
        if box_area(box) < SMALL_BOX_AREA:
            rgb = read_pixels(hit.image_index)
            box = refine_by_colour(scale_boxes(box, grid_size, rgb.shape[1::-1]), rgb)
            box = scale_boxes(box, rgb.shape[1::-1], grid_size)
        box = clip_boxes_to_image(scale_boxes(box, grid_size, image_size), image_size)
        boxes[row] = round_boxes(box[None], image_size)[0]
    return boxes
