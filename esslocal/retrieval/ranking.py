"""Finds the exact top boxes of many score maps, by a best-first search that prunes most maps."""

import heapq
import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from esslocal.retrieval.contrast_search import (
    SizeWeights,
    compute_bound,
    compute_peak_bounds,
    find_boxes_above,
)
from esslocal.utils.types import Array

SizeWeightsGetter = Callable[[tuple[int, ...]], SizeWeights]
"""Returns the size weights for score maps of a given shape."""


class Hit(NamedTuple):
    """A box on one of the score maps, in patches."""

    score: float
    image_index: int
    box: tuple[float, ...]


SearchFunction = Callable[[Sequence[Array], SizeWeightsGetter, int, int], list[Hit]]

_MIN_HIT_SCORE = 1e-6
"""Above the rounding error in the score of an all-zero box."""


def find_top_hits(
    score_maps: Sequence[Array],
    get_size_weights: SizeWeightsGetter,
    max_hits: int,
    max_hits_per_image: int,
) -> list[Hit]:
    """Return the `max_hits` best boxes of all `score_maps`, by descending score.

    A priority queue orders the maps by upper bound, initially their peak. A map that is popped for
    the first time gets a tighter bound; the second time, it is searched for boxes that would enter
    the current top hits. The search ends when no bound exceeds them. The earlier map wins a tie.
    """
    queue = [(-bound, index, False) for index, bound in enumerate(compute_peak_bounds(score_maps))]
    heapq.heapify(queue)
    top_hits: list[tuple[tuple[float, int, int], Hit]] = []
    min_score = _MIN_HIT_SCORE
    while queue and -queue[0][0] > min_score:
        _, image_index, is_tight = heapq.heappop(queue)
        scores = score_maps[image_index]
        size_weights = get_size_weights(scores.shape)
        if not is_tight:
            heapq.heappush(queue, (-compute_bound(scores, size_weights), image_index, True))
            continue
        boxes = islice(find_boxes_above(scores, size_weights, min_score), max_hits_per_image)
        for rank, (score, box) in enumerate(boxes):
            hit = Hit(score, image_index, tuple(edge / size_weights.cells for edge in box))
            entry = (score, -image_index, -rank), hit
            if len(top_hits) < max_hits:
                heapq.heappush(top_hits, entry)
            elif heapq.heappushpop(top_hits, entry) is entry:
                break
        if len(top_hits) == max_hits:
            # Just below the lowest hit, which an equal score in an earlier map would displace.
            min_score = math.nextafter(top_hits[0][1].score, 0)
    return [hit for _, hit in sorted(top_hits, reverse=True)]
