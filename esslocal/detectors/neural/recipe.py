"""Deriving the working scale, tiling, augmentation and training length from the training boxes."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.box_ops import box_area
from esslocal.detectors.flip_sensitivity import find_flip_sensitive_classes
from esslocal.detectors.neural.metadata import (
    COARSE_STRIDE,
    HeadConfig,
    ResizeConfig,
)
from esslocal.detectors.neural.settings import Scale, Settings, Transformer
from esslocal.samples import Sample
from esslocal.utils.errors import log
from esslocal.utils.types import Array

HEAD_CONFIGS = {
    "wide": HeadConfig(),
    "slim": HeadConfig(
        coarse_channels=96,
        fine_channels=48,
        depth=2,
        regressor_kernel_size=1,
        roi_channels=32,
        roi_size=12,
        embedding_size=128,
        uses_affinity=False,
        roi_dropout=0,
    ),
}

_TILE_SIZE = 2048
"""The longest side of one network input, in working pixels. It bounds memory use."""
_REFERENCE_IMAGE_SIDE = 1024
"""Beyond this working side, the transformer's patch count grows with the area. Without a
transformer, it is the budget for the working scale."""
_OVER_BUDGET_OBJECT_FRACTION = 0.65
"""In an image that is larger than its budget, objects need this fraction of their minimum size."""
_MAX_UPSCALE_FACTOR = 3.0
"""Enlarging small objects further only costs time."""
_MAX_QUARTILE_UPSCALE_FACTOR = 1.4
"""The same limit if only the smallest quarter of the objects need enlarging."""
_MAX_SPARSE_FRACTION = 0.7
"""If the transformer may encode more of the patches than this, it encodes all of them."""
_TRANSFORMER_PIXELS_PER_BATCH = 333_000
_CONVNET_PIXELS_PER_BATCH = 270_000
"""Smaller batches make steps faster, but their gradients noisier."""
_MIN_TRANSFORMER_CROP_SIZE = 224
"""A smaller crop gives the transformer too little context."""
_MIN_CONVNET_CROP_SIZE = 256
"""In a smaller crop, padding makes a pretrained network's features unlike those of an image."""
_MAX_CROP_SIZE = 384
CROP_SIZE_MULTIPLE = 32
_DEFAULT_TUNED_LAYERS = 8
"""More layers adapt better to unfamiliar image domains, but train more slowly."""
_MAX_LOG_SIZE_STD = 0.55
"""The transformer is frozen if the within-class deviation of log object size exceeds this."""
_REFERENCE_STEP_COUNT = 800
_TUNED_REFERENCE_STEP_COUNT = 600
"""A step that fine-tunes a transformer takes longer."""
_REFERENCE_IMAGE_COUNT = 30
_STEP_COUNT_EXPONENT = 0.5
"""The step count is the reference count × (images / reference images) ** this exponent."""
_MIN_WARM_STEP_FRACTION = 0.25
_MIN_ADDED_CLASS_STEP_FRACTION = 0.5
"""A warm start takes the fraction of the steps that the new images make up, but at least these."""
_MAX_WARM_SCALE_RATIO = 1.5
"""A warm start warns if the boxes suggest a working scale that differs by more than this."""
_MIN_ORIENTED_LOG_ASPECT = 0.1
"""Classes whose mean log aspect ratio is at least this far from 0 have a fixed orientation."""


class Recipe(msgspec.Struct, frozen=True):
    """The hyperparameters for one training set."""

    resize_config: ResizeConfig
    head_config: HeadConfig
    crop_size: int
    """The side of a training crop, in working pixels."""
    batch_size: int
    steps: int
    has_transformer: bool
    tuned_layers: int
    replays: int
    horizontal_flip: bool
    rotate_90: bool
    mosaic_probability: float

    def __str__(self) -> str:
        config = self.resize_config
        scale = f"× {config.scale_factor:.3g}"
        is_tiled = config.get_max_working_side() > config.tile_size
        transformer = "fine-tuned" if self.tuned_layers else "frozen"
        fraction = f"{config.patch_fraction:.0%} of the patches"
        return ", ".join(
            [
                f"images {config.long_side} pixels long" if config.long_side else f"images {scale}",
                f"a stride of {COARSE_STRIDE / 2 / config.scale_factor:.2g} original pixels",
                f"tiles of {config.tile_size}" if is_tiled else "no tiles",
                "horizontal flips" if self.horizontal_flip else "no horizontal flips",
                "right-angle rotations" if self.rotate_90 else "no rotations",
                *[f"a {transformer} transformer on {fraction}"] * self.has_transformer,
                f"{self.steps} steps of {self.batch_size} crops",
            ]
        )


def choose_resize_config(samples: Sequence[Sample], settings: Settings) -> ResizeConfig:
    """Choose the working scale at which the objects of `samples` suit the network.

    Images are resized to one long side, unless object sizes vary less in pixels than relative to
    their images, as in microscopy. Then all images are scaled by one factor.
    """
    long_sides = np.array([max(sample.size) for sample in samples])
    median_long_side = float(np.median(long_sides))
    boxes = np.concatenate([sample.boxes for sample in samples])
    object_sizes = np.sqrt(box_area(boxes))
    image_sides = np.repeat(long_sides, [len(sample.boxes) for sample in samples])
    use_fixed_factor = (
        not settings.data.max_side
        and np.log(object_sizes).std() < np.log(object_sizes / image_sides).std() - 0.1
    )
    reference_sides = median_long_side if use_fixed_factor else image_sides
    quartile_size, median_size = np.quantile(object_sizes / reference_sides, [0.25, 0.5]).tolist()
    aspect_ratio = float(np.median([min(sample.size) / max(sample.size) for sample in samples]))
    dino, budget_count = settings.features.dino, _REFERENCE_IMAGE_SIDE / COARSE_STRIDE
    if dino.model:
        budget_count = math.sqrt(dino.patch_count / aspect_ratio)
    cell_count = _choose_cell_count(
        quartile_size, median_size, median_long_side, budget_count, settings.scale
    )
    long_side = settings.data.max_side or cell_count * COARSE_STRIDE
    scale_factor = long_side / median_long_side
    object_lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    large_object_length = np.quantile(object_lengths / reference_sides, 0.95) * long_side
    area = min(aspect_ratio * long_side**2, _REFERENCE_IMAGE_SIDE**2)
    patch_fraction = round(dino.patch_count * PATCH_SIZE**2 / area, 2)
    is_sparse = dino.model and patch_fraction <= _MAX_SPARSE_FRACTION
    return ResizeConfig(
        long_side=0 if use_fixed_factor else long_side,
        scale_factor=_round_to_quarter_octave(scale_factor) if use_fixed_factor else scale_factor,
        max_training_side=int(long_sides.max()),
        median_object_size=median_size * long_side,
        tile_size=_TILE_SIZE,
        tile_overlap=int(np.clip(large_object_length, 4 * COARSE_STRIDE, _TILE_SIZE / 4)),
        patch_fraction=max(patch_fraction, 0.01) if is_sparse else 1.0,
    )


def _choose_cell_count(
    quartile_size: float,
    median_size: float,
    median_long_side: float,
    budget_count: float,
    scale: Scale,
) -> int:
    """Choose the number of cells along an image's long side.

    The object sizes are fractions of that side, and `median_long_side` is in pixels. Only very
    small objects raise the result above `budget_count`.
    """
    default_count, original_count = scale.image_cells, median_long_side / COARSE_STRIDE
    count_for_median = scale.min_object_cells / median_size
    count_for_quartile = min(
        scale.min_object_cells / quartile_size, _MAX_QUARTILE_UPSCALE_FACTOR * original_count
    )
    count = min(
        max(default_count, count_for_median, count_for_quartile),
        scale.max_object_cells / median_size,
        max(_MAX_UPSCALE_FACTOR * original_count, default_count),
        max(default_count, budget_count, _OVER_BUDGET_OBJECT_FRACTION * count_for_median),
    )
    count = max(count, default_count / 2)
    return max(round(default_count * _round_to_quarter_octave(count / default_count)), 1)


def _round_to_quarter_octave(ratio: float) -> float:
    """Round to a power of 2 ** 0.25, so that adding a few images rarely invalidates the cache."""
    return float(2 ** (round(4 * math.log2(ratio)) / 4))


def adapt_resize_config(
    config: ResizeConfig, samples: Sequence[Sample], settings: Settings
) -> ResizeConfig:
    """Return an initial model's `config` for `samples`. Warns if its scale does not suit them."""
    preferred = choose_resize_config(samples, settings)
    sizes = [sample.size for sample in samples]
    ratio = np.median(
        [config.compute_scale(size) / preferred.compute_scale(size) for size in sizes]
    )
    if max(ratio, 1 / ratio) > _MAX_WARM_SCALE_RATIO:
        log.warning(
            "the initial model's working scale is %.2g times the one that suits these boxes, and "
            "is kept; training with --init none may be more accurate",
            ratio,
        )
    max_side = max(config.max_training_side, preferred.max_training_side)
    return msgspec.structs.replace(config, max_training_side=max_side)


def choose_step_fraction(seen_fraction: float, has_added_classes: bool) -> float:
    """Choose a warm start's fraction of the steps, given that of the images it has already seen."""
    minimum = _MIN_ADDED_CLASS_STEP_FRACTION if has_added_classes else _MIN_WARM_STEP_FRACTION
    return max(1 - seen_fraction, minimum)


def choose_recipe(
    samples: Sequence[Sample],
    settings: Settings,
    resize_config: ResizeConfig | None = None,
    step_fraction: float = 1.0,
) -> Recipe:
    """Choose from `samples` every hyperparameter that `settings` does not fix.

    A warm start fixes `resize_config` too, and scales the derived step count by `step_fraction`.
    """
    config, training = resize_config or choose_resize_config(samples, settings), settings.training
    labels = np.concatenate([sample.labels for sample in samples])
    scaled_samples = [(sample, config.compute_scale(sample.size)) for sample in samples]
    box_sizes = np.concatenate(
        [(sample.boxes[:, 2:] - sample.boxes[:, :2]) * scale for sample, scale in scaled_samples]
    )
    image_sides = np.array(
        [math.sqrt(math.prod(sample.size)) * scale for sample, scale in scaled_samples]
    )
    image_side = float(np.median(image_sides))
    tuned_layers = _choose_tuned_layers(settings.features.dino, labels, np.sqrt(box_sizes.prod(1)))
    min_crop_size, batch_pixels = _MIN_CONVNET_CROP_SIZE, _CONVNET_PIXELS_PER_BATCH
    if has_transformer := bool(settings.features.dino.model):
        min_crop_size, batch_pixels = _MIN_TRANSFORMER_CROP_SIZE, _TRANSFORMER_PIXELS_PER_BATCH
    preferred_size = max(1.3 * np.quantile(box_sizes.max(axis=1), 0.8), min_crop_size)
    crop_size = min(preferred_size, _MAX_CROP_SIZE, image_side)
    crop_size = max(round(crop_size / CROP_SIZE_MULTIPLE), 2) * CROP_SIZE_MULTIPLE
    batch_size = int(np.clip(round(batch_pixels / crop_size**2), 2, 8))
    step_factor = (len(samples) / _REFERENCE_IMAGE_COUNT) ** _STEP_COUNT_EXPONENT
    reference_count = _TUNED_REFERENCE_STEP_COUNT if tuned_layers else _REFERENCE_STEP_COUNT
    steps = training.steps or math.ceil(
        training.step_multiplier * reference_count * step_factor * step_fraction
    )

    if (horizontal_flip := settings.data.horizontal_flip) == "auto":
        horizontal_flip = not find_flip_sensitive_classes(samples)
    if (rotate_90 := settings.data.rotate_90) == "auto":
        rotate_90 = (
            horizontal_flip
            and not _has_fixed_orientation(labels, box_sizes)
            and not find_flip_sensitive_classes(samples, np.rot90)
        )
    return Recipe(
        resize_config=config,
        head_config=HEAD_CONFIGS[settings.ranker.head],
        crop_size=crop_size,
        batch_size=batch_size,
        steps=steps,
        has_transformer=has_transformer,
        tuned_layers=tuned_layers,
        replays=training.replays,
        horizontal_flip=horizontal_flip,
        rotate_90=rotate_90,
        mosaic_probability=training.mosaic_probability,
    )


def _choose_tuned_layers(dino: Transformer, labels: Array, object_sizes: Array) -> int:
    """Freeze the transformer if `object_sizes` vary widely within classes, as in everyday scenes.

    A small dataset covers little of such variation, so fine-tuning on it degrades the pretrained
    features. With a fixed camera, fine-tuning improves them.
    """
    if not dino.model:
        return 0
    if dino.tuned_layers != "auto":
        return dino.tuned_layers
    log_sizes = np.log(object_sizes)
    class_means = np.bincount(labels, log_sizes) / np.maximum(np.bincount(labels), 1)
    is_varied = (log_sizes - class_means[labels]).std() > _MAX_LOG_SIZE_STD
    return 0 if is_varied else _DEFAULT_TUNED_LAYERS


def _has_fixed_orientation(labels: Array, box_sizes: Array) -> bool:
    """Return whether the (width, height) `box_sizes` of the classes tend to be wide or tall."""
    log_aspect_sums = np.bincount(labels, np.log(box_sizes[:, 0] / box_sizes[:, 1]))
    return bool(abs(log_aspect_sums).sum() / len(labels) >= _MIN_ORIENTED_LOG_ASPECT)
