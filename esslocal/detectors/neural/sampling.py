"""Sampling batches of augmented crops from the training images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from esslocal.detectors.neural import augmentation
from esslocal.detectors.neural.augmentation import Crop, TrainingBatch
from esslocal.detectors.neural.recipe import Recipe
from esslocal.samples import Sample, Stored
from esslocal.utils.types import Array

type LossInputs = tuple[Tensor | None, Tensor, Tensor, Tensor]
"""The transformer's features, if any, and the fields of a `TrainingBatch`."""

_BACKGROUND_WEIGHT = 0.2
"""The sampling weight that every image has, as a fraction of the mean weight for objects."""
_SEEN_IMAGE_WEIGHT = 0.5
"""The relative sampling weight of an image that the initial weights were trained on."""


class CropSampler:
    """Samples crops of `samples`, whose `image_loaders` each return the array `pixels`.

    The samples of the mask `is_validation` are excluded before `calibration_step`. `is_seen` is
    that of a `WarmStart`. An object's weight is the inverse square root of its class's frequency.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        image_loaders: Sequence[Stored],
        recipe: Recipe,
        is_validation: Array,
        calibration_step: int,
        is_seen: Array | None = None,
    ) -> None:
        self.samples, self.image_loaders, self.recipe = samples, image_loaders, recipe
        self.is_validation, self.calibration_step = is_validation, calibration_step
        class_counts = np.bincount(np.concatenate([sample.labels for sample in samples]))
        self.class_weights = np.maximum(class_counts, 1) ** -0.5
        self.image_weights = np.sqrt(
            [self.class_weights[sample.labels].sum() for sample in samples]
        )
        self.image_weights += _BACKGROUND_WEIGHT * self.image_weights.mean()
        if is_seen is not None:
            self.image_weights[is_seen] *= _SEEN_IMAGE_WEIGHT

    def sample_crop(self, step: int, rng: np.random.Generator) -> Crop:
        """Return a crop or a mosaic of images that `step` may train on, without colour jitter."""
        weights = self.image_weights * (~self.is_validation | (step >= self.calibration_step))

        def sample_tile(size: Array) -> Crop:
            index = int(rng.choice(len(weights), p=weights / weights.sum()))
            sample, pixels = self.samples[index], self.image_loaders[index]()["pixels"]
            object_weights = self.class_weights[sample.labels]
            return augmentation.sample_crop(sample, pixels, size, object_weights, self.recipe, rng)

        if rng.random() < self.recipe.mosaic_probability:
            return augmentation.sample_mosaic(sample_tile, self.recipe.crop_size, rng)
        return sample_tile(np.full(2, self.recipe.crop_size))


class BatchSampler:
    """Samples new crops for every step of a network that has no transformer."""

    def __init__(self, crop_sampler: CropSampler, device: torch.device) -> None:
        self.crop_sampler, self.recipe, self.device = crop_sampler, crop_sampler.recipe, device

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that a resumed run must restore in place."""
        return {}

    def sample_batch(self, step: int, rng: np.random.Generator) -> LossInputs:
        """Return the batch for `step`."""
        crops = [self.crop_sampler.sample_crop(step, rng) for _ in range(self.recipe.batch_size)]
        return None, *self._to_tensors(augmentation.collate_crops(crops, rng))

    def _to_tensors(self, batch: TrainingBatch) -> tuple[Tensor, Tensor, Tensor]:
        images, boxes, labels = (torch.from_numpy(array).to(self.device) for array in batch)
        return images, boxes, labels
