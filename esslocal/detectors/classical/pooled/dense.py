"""The dense classifier (§6.3): class probabilities for each grid cell, from a window around it.

A cell's target is highest at the centre of an object and decreases towards the edge of its box. A
low threshold on the map therefore finds groups of objects, and a high one separates neighbours.
"""

from collections.abc import Sequence

import numpy as np

from esslocal.box_ops import box_area
from esslocal.detectors.classical import mlp
from esslocal.detectors.classical.encoded_samples import EncodedSample, create_rng
from esslocal.detectors.classical.pooled.settings import PooledConfig
from esslocal.detectors.classical.search_grid import SearchGrid
from esslocal.detectors.interface import Journal
from esslocal.features.encoding import ImageFeatures
from esslocal.features.pooling import BoxPooler, make_pooling_regions
from esslocal.utils.types import Array, Arrays

BASE_RATE = 0.25
"""The probability at which a cell contributes zero to a box's score."""
_CELLS_PER_IMAGE = 48
"""The cells sampled from each image in a training step. More make a step slower."""
_MAX_CROWD_OBJECTS = 200
"""With `search.peaks`, two cells are sampled per object, for up to this many objects."""
_CELLS_PER_CHUNK = 256
"""The cells pooled at once, which bounds memory."""


def fit(
    examples: Sequence[EncodedSample], class_count: int, config: PooledConfig, journal: Journal
) -> Arrays:
    """Train the MLP that classifies a cell's pooled window, and return its parameters."""
    rng = create_rng(config.seed, "dense")

    def sample_batch(index: int) -> mlp.Batch:
        """Sample half the cells uniformly, and half inside uniformly chosen objects."""
        example = examples[index]
        pooler = BoxPooler(example.load_features())
        grid = SearchGrid.from_image_size(pooler.features.size, config.search.grid_size)
        object_count = min(len(example.boxes), _MAX_CROWD_OBJECTS) if config.search.peaks else 0
        cell_count = max(_CELLS_PER_IMAGE, 2 * object_count)
        points = rng.random((cell_count, 2)) * pooler.features.size
        if len(example.boxes):
            gt_boxes = rng.choice(example.boxes, cell_count // 2)
            points[::2] = rng.uniform(gt_boxes[:, :2], gt_boxes[:, 2:])
        centres = (points // grid.cell_size + 0.5) * grid.cell_size
        targets = assign_targets(centres, example, class_count, grid)
        keep = (targets[:, 0] < 1) | ~example.is_ignored(np.hstack([centres - 0.5, centres + 0.5]))
        inputs = _pool_windows(pooler, grid, centres[keep], config)
        return mlp.Batch(inputs, targets[keep], np.empty((len(inputs), 0)))

    return mlp.fit(len(examples), sample_batch, config.dense, rng, journal)


def predict_probabilities(
    features: ImageFeatures, parameters: Arrays, config: PooledConfig
) -> Array:
    """Return the (classes, rows, columns) probability maps of an image."""
    pooler = BoxPooler(features)
    grid = SearchGrid.from_image_size(features.size, config.search.grid_size)
    centres = grid.compute_cell_centres()
    chunks = np.array_split(centres, len(centres) // _CELLS_PER_CHUNK + 1)
    logits = np.vstack(
        [mlp.forward(parameters, _pool_windows(pooler, grid, chunk, config)) for chunk in chunks]
    )
    return mlp.softmax(logits).T[1:].reshape(-1, *grid.size[::-1]).astype(np.float64)


def assign_targets(
    centres: Array, example: EncodedSample, class_count: int, grid: SearchGrid
) -> Array:
    """Return the (n, 1 + classes) soft labels of the cells at the (n, 2) `centres`, in pixels.

    Where ground-truth boxes overlap, the smaller occludes the larger.
    """
    targets = np.zeros((len(centres), class_count + 1))
    for index in np.argsort(-box_area(example.boxes), kind="stable"):
        top_left, bottom_right = example.boxes[index].reshape(2, 2)
        sides = np.maximum(bottom_right - top_left, grid.cell_size)
        offsets = np.abs(2 * centres - top_left - bottom_right) / sides
        centreness = np.where(offsets.max(axis=1) <= 1, np.prod(1 - 0.6 * offsets**2, axis=1), 0)
        targets *= 1 - centreness[:, None]
        targets[centreness > 0, example.labels[index] + 1] = centreness[centreness > 0]
    targets[:, 0] = 1 - targets.sum(axis=1)
    return targets


def _pool_windows(
    pooler: BoxPooler, grid: SearchGrid, centres: Array, config: PooledConfig
) -> Array:
    """Pool the window at each centre and, for the cheap `vectors`, its four neighbours too."""
    radius = grid.cell_size * config.localizer.window / 2
    regions = [
        make_pooling_regions(1, float(feature.encoding == "vectors"))
        for feature in config.features.values()
    ]
    return pooler.pool_boxes(np.hstack([centres - radius, centres + radius]), regions)
