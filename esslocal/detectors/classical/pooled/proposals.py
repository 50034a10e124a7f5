"""Generates box proposals by exact searches of thresholded probability maps."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from esslocal.box_ops import box_iou, nms
from esslocal.detectors.classical.pooled.settings import Search
from esslocal.search import Sum, best_box, several
from esslocal.utils.types import Array, Box

_FloatBox = tuple[float, ...]

_MIN_MAP_PROBABILITY = 0.03
"""A map or tile whose maximum is below this yields no proposals."""
_PROPOSAL_NMS_IOU = 0.75
"""Higher keeps more near-duplicate proposals, which slows the refiner."""
_MIN_PEAK_PROBABILITY = 0.15
"""A local maximum below this yields no proposal. Lower finds weaker objects, more slowly."""
_MIN_PEAKS_FOR_SPLITTING = 20
"""The peaks needed to trust their median size. Fewer would split objects that are only larger."""
_EDGE_TARGET_RATIO = 0.4
"""The dense classifier's target at the edge of a box, as a fraction of that at the centre."""
_TILE_THRESHOLD = 0.5
"""The fraction of a tile's maximum that is subtracted before it is searched."""
_SPLIT_SCORE_FACTOR = 0.6
"""The score of a half or third of a box, relative to that of the whole box."""


def generate_proposals(maps: Array, settings: Search) -> Array:
    """Return (n, 4) proposals in grid cells from the (classes, rows, columns) probability `maps`.

    Those from the thresholds come first, by descending score, and then any around peaks.
    """
    scored = [
        pair for probabilities in maps for pair in _search_thresholds(probabilities, settings)
    ]
    scored.sort(key=lambda pair: -pair[0])
    boxes = np.array(list(dict.fromkeys(box for _, box in scored)), np.float32).reshape(-1, 4)
    boxes = boxes[: 4 * settings.max_proposals]
    boxes = boxes[nms(boxes, _PROPOSAL_NMS_IOU)[: settings.max_proposals]]
    if settings.peaks:
        by_class = (_add_split_boxes([*_search_peaks(probabilities)]) for probabilities in maps)
        peak_boxes = np.array(list(itertools.chain(*by_class)), np.float32).reshape(-1, 4)
        is_new = box_iou(peak_boxes, boxes).max(axis=1, initial=0) <= _PROPOSAL_NMS_IOU
        boxes = np.vstack([boxes, peak_boxes[is_new]])
    return np.asarray(boxes)


def _search_peaks(probabilities: Array) -> Iterator[Box]:
    """Yield the best box in each watershed basin: the cells whose ascent ends at one maximum."""
    shape = probabilities.shape
    rows, columns = np.indices(shape)
    windows = sliding_window_view(np.pad(probabilities, 1, constant_values=-1), (3, 3))
    dy, dx = np.divmod(windows.reshape(*shape, 9).argmax(axis=2), 3)
    parents = np.ravel_multi_index((rows + dy - 1, columns + dx - 1), shape).ravel()
    for _ in range(probabilities.size.bit_length()):  # Pointer jumping, until each is its peak.
        parents = parents[parents]
    peaks, basins = np.unique(parents, return_inverse=True)
    basins = basins.reshape(shape)
    top_lefts = np.full((len(peaks), 2), probabilities.size)
    bottom_rights = np.zeros((len(peaks), 2), int)
    np.minimum.at(top_lefts, basins, np.dstack([columns, rows]))
    np.maximum.at(bottom_rights, basins, np.dstack([columns, rows]) + 1)
    for basin in np.flatnonzero(probabilities.flat[peaks] >= _MIN_PEAK_PROBABILITY):
        (left, top), (right, bottom) = top_lefts[basin], bottom_rights[basin]
        crop = probabilities[top:bottom, left:right] * (basins[top:bottom, left:right] == basin)
        x0, y0, x1, y1 = best_box(crop - _EDGE_TARGET_RATIO * crop.max()).box
        yield left + x0, top + y0, left + x1, top + y1


def _add_split_boxes(boxes: list[Box]) -> Iterator[_FloatBox]:
    """Yield the `boxes` and, in a crowd, split those well above the median size to that size."""
    yield from boxes
    if len(boxes) < _MIN_PEAKS_FOR_SPLITTING:
        return
    top_lefts, bottom_rights = np.hsplit(np.array(boxes), 2)
    sides = bottom_rights - top_lefts
    split_counts = np.clip(np.ceil(sides / np.median(sides, axis=0) - 0.3), 1, 4).astype(int)
    for index in np.flatnonzero(split_counts.max(axis=1) > 1):
        part_size = sides[index] / split_counts[index]
        for offset in np.ndindex(*split_counts[index]):
            yield *(corner := top_lefts[index] + part_size * offset), *(corner + part_size)


def _search_thresholds(probabilities: Array, settings: Search) -> Iterator[tuple[float, _FloatBox]]:
    """Yield (score, box) from a map minus each threshold, and then from each of its tiles."""
    for divisor in (1, *settings.tiles):
        is_whole = divisor == 1
        thresholds = settings.thresholds if is_whole else (_TILE_THRESHOLD,)
        box_count = settings.box_count if is_whole else 1
        for left, top, right, bottom in _list_tiles(probabilities.shape, divisor):
            tile = probabilities[top:bottom, left:right]
            if (maximum := tile.max()) < _MIN_MAP_PROBABILITY:
                continue
            for threshold in thresholds:
                quality = Sum(tile - threshold * maximum)
                for result in several(quality, box_count, 0.0, method=settings.method):
                    x0, y0, x1, y1 = result.box
                    score = tile[y0:y1, x0:x1].mean() / divisor**0.5
                    box = left + x0, top + y0, left + x1, top + y1
                    yield score, box
                    for part in _split_wide_box(box) if is_whole else ():
                        yield score * _SPLIT_SCORE_FACTOR, part


def _list_tiles(shape: tuple[int, ...], divisor: int) -> list[Box]:
    """List square tiles of 1 / `divisor` of the long side, which overlap by half."""
    side = -(-max(shape) // divisor)
    tops, lefts = (
        np.linspace(0, max(extent - side, 0), max(-(-2 * extent // side) - 1, 1))
        .astype(int)
        .tolist()
        for extent in shape
    )
    return [(x, y, x + side, y + side) for y in dict.fromkeys(tops) for x in dict.fromkeys(lefts)]


def _split_wide_box(box: Box) -> Iterator[_FloatBox]:
    """Yield the halves and thirds of a box that is wide enough to contain adjacent objects."""
    left, top, right, bottom = box
    for count in (2, 3):
        if (right - left) / count >= max(1.5, (bottom - top) / 4):
            edges = [left + (right - left) * index / count for index in range(count + 1)]
            for start, end in itertools.pairwise(edges):
                yield start, top, end, bottom
