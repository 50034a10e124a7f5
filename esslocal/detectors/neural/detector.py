"""Inference around the network: choosing an image's scale, tiling, and evidence.

This module does not import torch. PyTorch and ONNX Runtime each supply an `Engine`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector, Evidence
from esslocal.detectors.neural.metadata import COARSE_STRIDE, ModelMetadata, round_to_cells
from esslocal.detectors.neural.settings import Settings
from esslocal.inference.tiling import Tiled, TileGrid
from esslocal.settings import Table, as_table
from esslocal.utils.types import Array, Arrays

_MOSAIC_SIZE_RATIO = 2
"""An image more than this many times as long as every training image may be a mosaic."""
_PROBE_TILE_COUNT = 6
"""The number of tiles that are sampled to test for a mosaic. Each costs a forward pass."""
_PROBE_SCORE_MARGIN = 0.1
"""By how much their top score must exceed the whole image's. Higher values miss more mosaics."""
_PROBE_TILE_SIZE = 640
"""Their side in working pixels."""
_EXPORT_SECONDS = 70
_SAVED_SECONDS = 0.05
_SAVED_SECONDS_PER_PATCH = 0.0003
"""The approximate CPU time of exporting, and what the export then saves on each image."""
_EVIDENCE_MASK_SIZE = 112, 112
"""Masks are interpolated to this size before they are sampled."""


class Prediction(NamedTuple):
    """An engine's output for one image, in that image's pixels."""

    boxes: Array
    """(k, 4), after NMS."""
    scores: Array
    """(k,), calibrated."""
    labels: Array
    """(k,) class indices."""
    rois: Array
    """(n, 4), before NMS."""
    roi_scores: Array
    """(n, class), from 0 to 1."""
    mask_logits: Array
    """(n, m, m): the logit that each cell of an RoI is inside the object's box."""


class Engine(Protocol):
    """A runtime for the network."""

    benefits_from_export: bool
    """Whether an ONNX export would run faster."""

    def __call__(self, image: Array, scale: float) -> Prediction:
        """Run on (height, width, 3) uint8 RGB, which is resized by the factor `scale`."""

    def get_state(self) -> tuple[Table, Arrays]:
        """Return the backbones' configs and the network's weights, under their stored names."""

    def export_graphs(self, min_score: float) -> Iterator[tuple[str, bytes]]:
        """Implement `Detector.graphs`, for the default score threshold `min_score`."""


class NeuralDetector(Detector):
    """Chooses each image's scale, and tiles the images that are then too large for one pass."""

    config: Settings
    threaded = True

    def __init__(
        self, config: Settings, classes: list[str], metadata: ModelMetadata, engine: Engine
    ) -> None:
        self.config, self.classes, self.metadata, self.engine = config, classes, metadata, engine
        min_score = config.ranker.min_score
        self.min_score = metadata.score_threshold if min_score is None else min_score

    def count_images_to_repay_export(self) -> int | None:
        if not self.engine.benefits_from_export:
            return None
        config = self.metadata.resize_config
        patch_count = 0.0
        if self.config.features.dino.model:
            side = config.scale_factor * config.max_training_side / COARSE_STRIDE
            patch_count = config.patch_fraction * side**2
        return round(_EXPORT_SECONDS / (_SAVED_SECONDS + _SAVED_SECONDS_PER_PATCH * patch_count))

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        return [
            detections
            for scale, group in itertools.groupby(images, self._choose_scale)
            for detections in self._make_tiled_detector(scale).predict(list(group))
        ]

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        return self._make_tiled_detector(self._choose_scale(image)).evidence(image, labels)

    def state(self) -> tuple[Table, Arrays]:
        backbone_configs, arrays = self.engine.get_state()
        return {"learned": as_table(self.metadata)} | backbone_configs, arrays

    def graphs(self) -> Iterator[tuple[str, bytes]]:
        return self.engine.export_graphs(self.min_score or 0)

    def _make_tiled_detector(self, scale: float) -> Tiled:
        config, detector = self.metadata.resize_config, _SingleScaleDetector(self, scale)
        return Tiled(detector, config.tile_size / scale, config.tile_overlap / scale)

    def _choose_scale(self, image: Array) -> float:
        """Return the working pixels per pixel of `image`.

        A very large image is treated as a mosaic, and keeps the training images' scale factor, if
        its highest-contrast tiles score clearly higher than the downscaled image. It is too if the
        downscaled image has no detection and the training images were larger than those tiles.
        """
        config, size = self.metadata.resize_config, (image.shape[1], image.shape[0])
        default_scale, mosaic_scale = config.compute_scale(size), config.scale_factor
        is_oversized = max(size) > _MOSAIC_SIZE_RATIO * config.max_training_side
        if default_scale == mosaic_scale or not is_oversized:
            return default_scale
        mosaic_detector = self._make_tiled_detector(mosaic_scale)
        probe_side = _PROBE_TILE_SIZE / mosaic_scale
        grid = TileGrid(size, probe_side, min(mosaic_detector.margin, probe_side / 4))
        tiles = list(grid.crops(image))
        tiles.sort(key=lambda tile: -tile[::8, ::8].std())
        probes = tiles[: len(tiles) // 2 + 1 : len(tiles) // (2 * _PROBE_TILE_COUNT) + 1]
        tile_score = _compute_top_score(mosaic_detector, probes)
        image_score = _compute_top_score(self._make_tiled_detector(default_scale), [image])
        threshold = self.metadata.score_threshold
        if tile_score > max(image_score + _PROBE_SCORE_MARGIN, threshold):
            return mosaic_scale
        has_small_objects = config.get_max_working_side() > _PROBE_TILE_SIZE
        return mosaic_scale if image_score < threshold and has_small_objects else default_scale


def _compute_top_score(detector: Detector, images: Sequence[Array]) -> float:
    return float(Detections.concatenate(detector.predict(images)).scores.max(initial=0))


class _SingleScaleDetector(Detector):
    """One forward pass per image at `scale`, which is halved until the image fits in a tile."""

    def __init__(self, parent: NeuralDetector, scale: float) -> None:
        self.config, self.classes = parent.config, parent.classes
        self.parent, self.scale = parent, scale

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        class_names = np.array(self.classes, object)
        return [
            Detections.of(class_names[labels], scores, boxes)
            for boxes, scores, labels, *_ in map(self._run_engine, images)
        ]

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        """Sample mask logit × score² on a grid, keeping the extreme value among overlapping RoIs.

        A point takes the most positive value unless the most negative is four times as large.
        """
        *_, rois, roi_scores, masks = self._run_engine(image)
        object_size = self.parent.metadata.resize_config.median_object_size
        size = np.array(image.shape[1::-1])
        scales = round_to_cells(size * self._compute_scale(image)) / size
        steps = np.clip(object_size / 8, 4, 12) / scales
        x, y = (np.arange(step / 2, side, step) for side, step in zip(size, steps, strict=True))
        positive, negative = np.zeros((2, len(y), len(x), len(labels)))
        for (left, top, right, bottom), scores, mask in zip(rois, roi_scores, masks, strict=True):
            mask_logits = cv2.resize(mask, _EVIDENCE_MASK_SIZE)
            columns, mask_columns = _map_to_mask_cells(x, left, right, len(mask_logits))
            rows, mask_rows = _map_to_mask_cells(y, top, bottom, len(mask_logits))
            logits = mask_logits[np.ix_(mask_rows, mask_columns)]
            weights, region = logits[..., None] * scores[list(labels)] ** 2, np.ix_(rows, columns)
            positive[region] = np.maximum(positive[region], weights)
            negative[region] = np.minimum(negative[region], weights)
        weights = np.where(positive > -negative / 4, positive, negative)
        x, y = (coordinates.ravel() for coordinates in np.meshgrid(x, y))
        return [Evidence(x, y, column) for column in weights.reshape(len(x), len(labels)).T]

    def state(self) -> tuple[Table, Arrays]:
        return self.parent.state()

    def _run_engine(self, image: Array) -> Prediction:
        return self.parent.engine(image, self._compute_scale(image))

    def _compute_scale(self, image: Array) -> float:
        """Return the working pixels per pixel of `image`."""
        scale, tile_size = self.scale, self.parent.metadata.resize_config.tile_size
        while scale * max(image.shape[:2]) > tile_size + COARSE_STRIDE:
            scale /= 2
        return scale


def _map_to_mask_cells(
    coordinates: Array, start: float, end: float, mask_size: int
) -> tuple[Array, Array]:
    """Return the indices of the `coordinates` in [start, end), and their mask cell indices."""
    fractions = (coordinates - start) / (end - start + 1e-9)
    indices = np.flatnonzero((fractions >= 0) & (fractions < 1))
    return indices, (fractions[indices] * mask_size).astype(int)
