"""Training crops with random position, scale, flip, rotation and colour."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from esslocal.box_ops import box_area, clip_boxes_to_image, round_boxes
from esslocal.detectors.neural.recipe import Recipe
from esslocal.samples import Sample
from esslocal.utils.types import Array, Size

WHOLE_IMAGE = np.array([0, 0, 1, 1])
"""The normalized region that covers an image."""
PADDING_LABEL = -1
"""The label of the rows that pad a crop's objects to the batch's length."""
IGNORED_LABEL = -2
"""The label of a region that is neither an object nor background."""

_MAX_LOG_ZOOM = 0.4
_MAX_LOG_STRETCH = 0.15
_MAX_LOG_COLOUR_JITTER = 0.3
"""Stronger augmentation generalizes better, but needs more steps."""
_OBJECT_CROP_PROBABILITY = 0.7
"""The probability that a crop is positioned on an object. Other crops supply background."""
_MIN_VISIBILITY = 0.35
"""A truncated object keeps its label if more than this fraction of its area is in the crop."""
_MIN_IGNORE_VISIBILITY = 0.1
"""A less visible object is an ignored region down to this fraction, and background below it."""
_MOSAIC_SPLIT_RANGE = 0.3, 0.7
_FILL_COLOUR = 124, 116, 104


class Crop(NamedTuple):
    """A (height, width, 3) uint8 image with (n, 4) boxes and (n,) labels."""

    image: Array
    boxes: Array
    labels: Array


class TrainingBatch(NamedTuple):
    """Crops whose objects are padded to the same count."""

    images: Array
    """(crop, side, side, 3) uint8"""
    boxes: Array
    """(crop, object, 4) float32"""
    labels: Array
    """(crop, object): a class index, `PADDING_LABEL` or `IGNORED_LABEL`."""


def sample_crop(
    sample: Sample,
    pixels: Array,
    crop_size: Array,
    object_weights: Array,
    recipe: Recipe,
    rng: np.random.Generator,
) -> Crop:
    """Cut a crop of (width, height) `crop_size` from `sample`, with a random transform.

    `pixels` is the whole image at any size. `object_weights` are the relative probabilities of
    positioning the crop on each object.
    """
    size = np.array(sample.size)
    transform = recipe.resize_config.compute_scale(sample.size) * _sample_transform(recipe, rng)
    corners = (np.vstack([sample.boxes, sample.ignored]).reshape(-1, 2, 2) - size / 2) @ transform.T
    boxes = np.sort(corners, axis=1).reshape(-1, 4)
    objects = boxes[: len(sample.boxes)]
    centre = _sample_centre(abs(transform) @ size, crop_size, objects, object_weights, rng)
    translation = crop_size / 2 - centre
    image = _warp_image(pixels, transform * size, translation, crop_size)

    unclipped_boxes = boxes + np.tile(translation, 2)
    boxes = clip_boxes_to_image(unclipped_boxes, crop_size.tolist())
    visibility = box_area(boxes) / np.maximum(box_area(unclipped_boxes), 1e-9)
    labels = np.append(sample.labels, np.full(len(sample.ignored), IGNORED_LABEL))
    keep = visibility > np.where(labels == IGNORED_LABEL, 0, _MIN_IGNORE_VISIBILITY)
    labels = np.where(visibility > _MIN_VISIBILITY, labels, IGNORED_LABEL)
    return Crop(image, boxes[keep], labels[keep])


def sample_mosaic(
    sample_tile: Callable[[Array], Crop], side: int, rng: np.random.Generator
) -> Crop:
    """Join four crops, which `sample_tile` cuts at a given (width, height), into a square one.

    A mosaic has more objects and scenes than one crop does, for the same training time.
    """
    x, y = np.rint(side * rng.uniform(*_MOSAIC_SPLIT_RANGE, 2)).astype(int)
    image, boxes, labels = np.empty((side, side, 3), np.uint8), [], []
    for (left, right), (top, bottom) in product(pairwise((0, x, side)), pairwise((0, y, side))):
        tile = sample_tile(np.array([right - left, bottom - top]))
        image[top:bottom, left:right] = tile.image
        boxes.append(tile.boxes + np.array([left, top, left, top]))
        labels.append(tile.labels)
    return Crop(image, np.concatenate(boxes), np.concatenate(labels))


def _sample_transform(recipe: Recipe, rng: np.random.Generator) -> Array:
    """Return the 2 × 2 matrix of a random zoom, stretch, flip and right-angle rotation."""
    zoom, stretch = np.exp(rng.uniform(-1, 1, 2) * (_MAX_LOG_ZOOM, _MAX_LOG_STRETCH))
    sign = -1 if recipe.horizontal_flip and rng.random() < 0.5 else 1
    rotation = np.linalg.matrix_power([[0, 1], [-1, 0]], rng.integers(4) if recipe.rotate_90 else 0)
    return np.asarray(zoom * rotation @ np.diag([sign * stretch, 1 / stretch]))


def _sample_centre(
    image_size: Array, crop_size: Array, boxes: Array, weights: Array, rng: np.random.Generator
) -> Array:
    """Choose the centre of a crop, usually on an object.

    The result and the (n, 4) `boxes` are relative to the image's centre. A box is chosen with a
    probability proportional to its weight.
    """
    max_offset = abs(image_size - crop_size) / 2
    centre = rng.uniform(-1.2, 1.2, 2) * max_offset
    if weights.any() and rng.random() < _OBJECT_CROP_PROBABILITY:
        top_left, bottom_right = rng.choice(boxes, p=weights / weights.sum()).reshape(2, 2)
        max_jitter = np.maximum(crop_size - bottom_right + top_left, 0.08 * crop_size)
        centre = (top_left + bottom_right + rng.uniform(-1, 1, 2) * max_jitter) / 2
    return np.asarray(np.clip(centre, -max_offset, max_offset))


def _warp_image(pixels: Array, transform: Array, translation: Array, crop_size: Array) -> Array:
    """Return a crop in which a point p is at `transform` @ p + `translation`.

    p is the offset from the centre of `pixels`, in fractions of its width and height.
    """
    size = np.array(pixels.shape[1::-1])
    transform = transform / size
    corners = np.linalg.solve(transform, np.array([-translation, crop_size - translation]).T).T
    corners = corners + size / 2
    top_left = np.clip(corners.min(axis=0) - 2, 0, size - 1).astype(int)
    (left, top), (right, bottom) = top_left, (corners.max(axis=0) + 3).astype(int)
    # OpenCV rejects sides over 32,767, and its origin is the centre of the first pixel.
    offset = translation - 0.5 - transform @ (size / 2 - 0.5 - top_left)
    region, matrix = pixels[top:bottom, left:right], np.column_stack([transform, offset])
    return cv2.warpAffine(region, matrix, crop_size.tolist(), borderValue=_FILL_COLOUR)


def resize_region(pixels: Array, region: Array, size: Size) -> Array:
    """Resize the (4,) normalized `region` of `pixels` to (width, height), without aliasing."""
    image_size = pixels.shape[1], pixels.shape[0]
    left, top, right, bottom = round_boxes(region[None] * (image_size * 2), image_size)[0]
    interpolation = cv2.INTER_AREA if size[0] < 0.77 * (right - left) else cv2.INTER_LINEAR
    return cv2.resize(pixels[top:bottom, left:right], size, interpolation=interpolation)


def collate_crops(crops: Sequence[Crop], rng: np.random.Generator) -> TrainingBatch:
    """Stack `crops` into a padded batch, applying independent colour jitter to each."""
    images = np.stack([jitter_colours(crop.image, rng) for crop in crops])
    shape = len(crops), max(1, *(len(crop.labels) for crop in crops))
    boxes = np.tile(np.array([0, 0, 32, 32], np.float32), (*shape, 1))
    labels = np.full(shape, PADDING_LABEL)
    for index, crop in enumerate(crops):
        object_count = len(crop.labels)
        boxes[index, :object_count], labels[index, :object_count] = crop.boxes, crop.labels
    return TrainingBatch(images, boxes, labels)


def jitter_colours(image: Array, rng: np.random.Generator) -> Array:
    """Randomly change the saturation, contrast, tint and brightness of a uint8 RGB `image`."""
    limits = -_MAX_LOG_COLOUR_JITTER, _MAX_LOG_COLOUR_JITTER
    saturation, contrast, *tint = np.exp(rng.uniform(*limits, 5) * (1.5, 1, *[0.15] * 3))
    mixing = (1 / 3 + saturation * (np.eye(3) - 1 / 3)) * contrast * np.array(tint)[:, None]
    brightness = 115 * (1 - contrast) + 80 * rng.uniform(*limits)
    return cv2.transform(image, np.column_stack([mixing, np.full(3, brightness)]))
