"""Runs any detector over the tiles of a large image, and merges objects across tile borders."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from esslocal.box_ops import box_iou, contains_points
from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector, Evidence
from esslocal.samples import Sample
from esslocal.settings import Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays, Size

_TILE_BATCH_SIZE = 16
"""The tiles per call of the detector. Larger batches use a GPU better, and take more memory."""
_LEVEL_SCALE_FACTOR = 4
"""The ratio of tile sides in successive levels. A lower ratio covers more sizes, more slowly."""
_BORDER_TOLERANCE_FRACTION = 0.1
"""A box within this fraction of the tile overlap from an inner border counts as truncated."""
_MATCH_IOU_THRESHOLD = 0.5
"""Boxes from two tiles or levels with a higher IoU are one object."""


class Tiled(Detector):
    """Detects small objects in tiles, and large ones in coarser levels up to the whole image.

    Parameters
    ----------
    detector : Detector
        Receives each tile as a separate image.
    side : float
        The maximum side of a tile, in the image's pixels. A smaller image is one tile.
    margin : float
        The overlap of adjacent tiles in pixels, at most half of `side`. An object that is no
        larger lies entirely within some tile.
    """

    def __init__(self, detector: Detector, side: float, margin: float) -> None:
        if not 0 < margin <= side / 2:
            raise InputError(
                "margin (tile overlap) must be in (0, side / 2]; "
                f"got margin={margin:g}, side={side:g}"
            )
        self.detector, self.side, self.margin = detector, side, margin
        self.config, self.classes = detector.config, detector.classes
        self.min_score, self.threaded = detector.min_score, detector.threaded
        self.whole_pixels = detector.whole_pixels

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        grids_by_image = [list(self._generate_grids(image)) for image in images]
        tile_detections = self._detect_crops(
            crop
            for image, grids in zip(images, grids_by_image, strict=True)
            for grid in grids
            for crop in grid.crops(image)
        )
        results = []
        for grids in grids_by_image:
            detections, *coarser_levels = (
                grid.merge_detections(list(itertools.islice(tile_detections, len(grid.tiles))))
                for grid in grids
            )
            for finer_grid, coarse in zip(grids, coarser_levels, strict=False):
                detections = _add_large_objects(detections, coarse, finer_grid.tile_overlap)
            results.append(detections)
        return results

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        grid, points_by_tile = next(self._generate_grids(image)), []
        regions = grid.owned_regions.tolist()
        for crop, tile, region in zip(grid.crops(image), grid.tiles, regions, strict=True):
            evidence = self.detector.compute_sample_evidence(Sample.from_image(crop), labels)
            shifted = [np.array([x + tile[0], y + tile[1], weights]) for x, y, weights in evidence]
            points_by_tile.append(
                [points[:, contains_points(region, *points[:2])] for points in shifted]
            )
        return [Evidence(*np.hstack(points)) for points in zip(*points_by_tile, strict=True)]

    def state(self) -> tuple[Table, Arrays]:
        return self.detector.state()

    def _generate_grids(self, image: Array) -> Iterator[TileGrid]:
        """Yield a grid for each level, from the finest to a single tile."""
        size, side, tile_overlap = (image.shape[1], image.shape[0]), self.side, self.margin
        while len((grid := TileGrid(size, side, tile_overlap)).tiles) > 1:
            yield grid
            side, tile_overlap = side * _LEVEL_SCALE_FACTOR, tile_overlap * _LEVEL_SCALE_FACTOR
        yield grid

    def _detect_crops(self, crops: Iterator[Array]) -> Iterator[Detections]:
        for batch in itertools.batched(crops, _TILE_BATCH_SIZE, strict=False):
            yield from self.detector.predict_samples([Sample.from_image(crop) for crop in batch])


class TileGrid:
    """The fewest equal tiles of at most `max_side` pixels that cover an image of `size`."""

    def __init__(self, size: Size, max_side: float, tile_overlap: float) -> None:
        self.size, self.tile_overlap = size, tile_overlap
        columns, rows = (_compute_spans(length, max_side, tile_overlap) for length in size)
        self.shape = len(rows), len(columns)
        edges = np.array([np.column_stack([x, y]) for y in rows for x in columns])
        self.tiles = edges[:, :2].reshape(-1, 4)
        """(n, 4) boxes, in row-major order."""
        self.owned_regions = edges[:, 2:].reshape(-1, 4)
        """Each tile up to the middle of its overlaps. These regions partition the image."""

    def crops(self, image: Array) -> Iterator[Array]:
        """Yield each tile's pixels, as a view of `image`."""
        return (image[top:bottom, left:right] for left, top, right, bottom in self.tiles.tolist())

    def merge_detections(self, tile_detections: Sequence[Detections]) -> Detections:
        """Merge each tile's detections, given in the tile's pixels, into those of the image.

        An object that several tiles detected keeps its best untruncated box or, if tile borders
        truncate all of them, their bounding box. Unlike NMS, this joins disjoint fragments.
        """
        if len(tile_detections) == 1:
            return tile_detections[0]
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        tile_count = len(tile_detections)
        tile_indices = np.repeat(np.arange(tile_count), [*map(len, tile_detections)])
        tiles, detections = self.tiles[tile_indices], Detections.concatenate(tile_detections)
        boxes = detections.boxes + np.tile(tiles[:, :2], 2)
        detections = replace(detections, boxes=boxes)
        is_inner_border = tiles != (0, 0, *self.size)
        is_near_border = abs(boxes - tiles) < _BORDER_TOLERANCE_FRACTION * self.tile_overlap
        is_truncated = (is_inner_border & is_near_border).any(axis=1)
        # An adjacent tile sees more of a fragment whose centre is outside the owned region.
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        keep = ~is_truncated | contains_points([*self.owned_regions[tile_indices].T], *centres.T)

        starts = np.searchsorted(tile_indices, range(tile_count + 1))
        matches = np.hstack(list(self._match_adjacent_tiles(detections, starts)))
        graph = coo_array((np.ones(matches.shape[1]), matches), (len(detections),) * 2)
        object_count, object_ids = connected_components(graph, directed=False)
        order = np.lexsort((-detections.scores, is_truncated, object_ids))
        best_indices = order[np.searchsorted(object_ids[order], range(object_count))]
        merged = detections.select(best_indices)
        is_fragment = is_truncated[best_indices][object_ids]
        np.minimum.at(merged.boxes[:, :2], object_ids[is_fragment], boxes[is_fragment, :2])
        np.maximum.at(merged.boxes[:, 2:], object_ids[is_fragment], boxes[is_fragment, 2:])
        np.maximum.at(merged.scores, object_ids, detections.scores)
        return merged.select(np.bincount(object_ids, keep, object_count) > 0)

    def _match_adjacent_tiles(self, detections: Detections, starts: Array) -> Iterator[Array]:
        """Yield (2, n) indices of detections that match within their two tiles' intersection.

        The detections of tile i are those from `starts[i]` up to `starts[i + 1]`.
        """
        tile_indices = np.arange(len(self.tiles)).reshape(self.shape)
        yield np.empty((2, 0), int)
        for (row, column), first in np.ndenumerate(tile_indices):
            neighbours = tile_indices[row : row + 2, max(column - 1, 0) : column + 2]
            for second in neighbours[neighbours > first]:
                tiles = self.tiles[[first, second]]
                top_left = np.tile(tiles[:, :2].max(axis=0), 2)
                bottom_right = np.tile(tiles[:, 2:].min(axis=0), 2)
                parts = (detections.select(slice(*starts[i : i + 2])) for i in (first, second))
                clipped = (
                    replace(part, boxes=part.boxes.clip(top_left, bottom_right)) for part in parts
                )
                yield _match_detections(*clipped) + starts[[first, second], None]


def _compute_spans(length: int, max_side: float, tile_overlap: float) -> Array:
    """Return, along one axis, each tile's start and end followed by those of its owned region."""
    tile_count = max(1, math.ceil((length - tile_overlap) / (max_side - tile_overlap) - 1e-9))
    edges = np.linspace(tile_overlap / 2, length - tile_overlap / 2, tile_count + 1)
    starts, ends = edges[:-1] - tile_overlap / 2, edges[1:] + tile_overlap / 2
    edges[[0, -1]] = 0, length
    return np.rint(np.column_stack([starts, ends, edges[:-1], edges[1:]])).astype(int)


def _match_detections(first: Detections, second: Detections) -> Array:
    """Match by class and IoU, one to one and greedily by score. Returns (2, n) indices."""
    is_overlapping = box_iou(first.boxes, second.boxes) > _MATCH_IOU_THRESHOLD
    rows, columns = np.nonzero(is_overlapping & (first.labels[:, None] == second.labels))
    matches: dict[int, int] = {}
    matched_columns = set()
    for index in np.argsort(-(first.scores[rows] + second.scores[columns]), kind="stable"):
        if rows[index] not in matches and columns[index] not in matched_columns:
            matches[rows[index]] = columns[index]
            matched_columns.add(columns[index])
    return np.array([[*matches], [*matches.values()]], int)


def _add_large_objects(fine: Detections, coarse: Detections, tile_overlap: float) -> Detections:
    """Add to `fine` the objects of a coarser level that are larger than its `tile_overlap`.

    Of two matching detections, the one with the higher score is kept.
    """

    def is_larger(detections: Detections, min_side: float) -> Array:
        sides = detections.boxes[:, 2:] - detections.boxes[:, :2]
        return np.asarray(sides.max(axis=1) > min_side)

    coarse = coarse.select(is_larger(coarse, tile_overlap))
    candidates = np.flatnonzero(is_larger(fine, tile_overlap * _MATCH_IOU_THRESHOLD))
    fine_indices, coarse_indices = _match_detections(fine.select(candidates), coarse)
    fine_indices, coarse_indices = candidates[fine_indices], coarse_indices + len(fine)
    combined = Detections.concatenate([fine, coarse])
    is_fine_lower = combined.scores[fine_indices] < combined.scores[coarse_indices]
    suppressed = np.where(is_fine_lower, fine_indices, coarse_indices)
    return combined.select(np.delete(np.arange(len(combined)), suppressed))
