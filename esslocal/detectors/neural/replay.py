"""Training batches from a replay buffer of the transformer's features of crops.

The transformer takes most of a step's time, but the heads need the most steps. So each batch of new
crops is followed by batches of recent crops, whose stored features train only the heads.
"""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.detectors.neural import augmentation
from esslocal.detectors.neural.augmentation import Crop, TrainingBatch
from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.patch_selection import select_patches
from esslocal.detectors.neural.recipe import CROP_SIZE_MULTIPLE
from esslocal.detectors.neural.sampling import BatchSampler, CropSampler, LossInputs
from esslocal.utils.types import Array

_BUFFER_PATCH_COUNT = 2**16
"""A larger buffer mixes the crops better, but takes 3 KB per patch and has staler features."""
_LOG_ZOOM_RANGE = -0.42, 0.28
_MAX_LOG_STRETCH = 0.15
"""Stronger distortion makes replayed features less like those that the transformer would give."""


class ReplayBuffer(BatchSampler):
    """Stores the features of recent crops. Pixels and boxes are regenerated from a crop's index."""

    def __init__(self, crop_sampler: CropSampler, network: Network, seed: int) -> None:
        super().__init__(crop_sampler, network.device)
        recipe, self.network, self.seed = self.recipe, network, seed
        self.steps_per_cycle = recipe.replays + 1
        grid_size = recipe.crop_size // PATCH_SIZE
        capacity = min(_BUFFER_PATCH_COUNT // grid_size**2, recipe.steps * recipe.batch_size)
        shape = capacity, grid_size, grid_size, network.dense_head.input_norm.num_features
        self.features = torch.zeros(shape, dtype=torch.float16, device=network.device)

    def state_dict(self) -> dict[str, Tensor]:
        return {"features": self.features}

    def sample_batch(self, step: int, rng: np.random.Generator) -> LossInputs:
        """Return new or replayed crops for `step`, always with new colour jitter."""
        batch_size, (capacity, grid_size) = self.recipe.batch_size, self.features.shape[:2]
        is_new = step % self.steps_per_cycle == 0
        crop_count = (step // self.steps_per_cycle + 1) * batch_size
        recent = np.arange(max(crop_count - capacity, 0), crop_count)
        indices = recent[-batch_size:] if is_new else rng.choice(recent, batch_size, replace=False)
        crops = [self._generate_crop(index) for index in indices.tolist()]
        batch, slots = augmentation.collate_crops(crops, rng), indices % capacity
        if is_new:
            images, boxes, labels = self._to_tensors(batch)
            features = self._encode_crops(images)
            self.features[slots] = features.detach().permute(0, 2, 3, 1).half()
            return features, images, boxes, labels
        batch, rows, columns = distort_batch(batch, grid_size, self.recipe.horizontal_flip, rng)
        features = self.features[np.ix_(slots, rows, columns)].permute(0, 3, 1, 2)
        return features.to(self.network.dtype), *self._to_tensors(batch)

    def _generate_crop(self, index: int) -> Crop:
        first_step = index // self.recipe.batch_size * self.steps_per_cycle
        return self.crop_sampler.sample_crop(
            first_step, np.random.default_rng([self.seed, index, 1])
        )

    def _encode_crops(self, images: Tensor) -> Tensor:
        """Select patches as in inference, but more of them, because most crops are on objects."""
        network = self.network
        if network.selector is None:
            return network.run_transformer(images)
        with torch.no_grad():
            priorities = network.compute_priorities(network.convnet(images)).flatten(1)
        indices = select_patches(priorities, math.sqrt(network.patch_fraction))
        return network.run_transformer(images, indices)


def distort_batch(
    batch: TrainingBatch, grid_size: int, horizontal_flip: bool, rng: np.random.Generator
) -> tuple[TrainingBatch, Array, Array]:
    """Randomly resize and flip `batch`, so that the heads cannot memorize its boxes.

    Also returns, for each new row and each new column of patches, the nearest index among the
    original `grid_size`.
    """
    side, log_zoom = batch.images.shape[1], rng.uniform(*_LOG_ZOOM_RANGE)
    zooms = np.exp(log_zoom + rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH) * np.array([1, -1]))
    size = CROP_SIZE_MULTIPLE * np.rint(zooms * side / CROP_SIZE_MULTIPLE).astype(int)
    counts = np.rint(size * grid_size / side).astype(int).clip(2)
    columns, rows = (((np.arange(count) + 0.5) * grid_size / count).astype(int) for count in counts)
    images = [cv2.resize(image, size.tolist()) for image in batch.images]
    boxes = batch.boxes * np.tile(size / side, 2).astype(np.float32)
    if horizontal_flip and rng.random() < 0.5:
        images, columns = [cv2.flip(image, 1) for image in images], columns[::-1].copy()
        boxes[..., [0, 2]] = int(size[0]) - boxes[..., [2, 0]]
    return TrainingBatch(np.stack(images), boxes, batch.labels), rows, columns
