"""Rescales the boxes of images that were resized after they were annotated."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import imagesize
import numpy as np

from esslocal.box_ops import scale_boxes
from esslocal.boxes import Annotation
from esslocal.images.decoding import read_image_size
from esslocal.images.value_range import Decoding
from esslocal.utils.errors import InputError
from esslocal.utils.types import Size

_SIZE_TOLERANCE = 1.05
"""The factor by which a box may exceed an image size and still count as drawn at that size."""


def rescale_annotations(
    annotations: Sequence[Annotation], decoding: Decoding
) -> dict[str, Annotation]:
    """Return, by id, the annotations of resized images, with boxes scaled to the actual size.

    A wrong stated size may instead be a converter's error. So images with the same stated and
    actual sizes are tested together: their boxes must fit the stated size, and either exceed the
    actual size, or the actual size must be a uniform enlargement.
    """
    groups = defaultdict(list)
    for image in annotations:
        actual_size = _read_differing_size(image, decoding) if image.labels else None
        if image.size and actual_size and sorted(actual_size) != sorted(image.size):
            groups[image.size, actual_size].append(image)
    rescaled = {}
    for (stated_size, actual_size), group in groups.items():
        extent = np.vstack([image.boxes for image in group]).max(axis=0)[2:] / _SIZE_TOLERANCE
        scale = np.divide(actual_size, stated_size)
        is_enlarged = scale.min() > _SIZE_TOLERANCE and scale.max() < 1.01 * scale.min()
        if (extent <= stated_size).all() and ((extent > actual_size).any() or is_enlarged):
            for image in group:
                boxes = scale_boxes(image.boxes, stated_size, actual_size)
                rescaled[image.id] = replace(image, boxes=boxes, size=actual_size)
    return rescaled


def _read_differing_size(image: Annotation, decoding: Decoding) -> Size | None:
    """Return the size of an image file, or None if it is unreadable or has the stated size."""
    if not (image.image and image.size):
        return None
    # This runs for every image, and imagesize parses a header several times faster than Pillow.
    if sorted(imagesize.get(image.image, exif_rotation=False)) == sorted(image.size):
        return None
    with suppress(InputError):
        return read_image_size(image.image, image.size, decoding)
    return None
