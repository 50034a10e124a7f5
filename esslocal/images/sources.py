"""Validation of the images that Python callers pass: paths, arrays, tensors and Pillow images."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from esslocal.images.video import VIDEO_SUFFIXES
from esslocal.utils.arguments import make_argument_error, parse_path
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.paths import get_suffix
from esslocal.utils.types import Array

_ARRAY_MODES = ("RGB", "RGBA", "L", "LA", "1", "I", "F")
"""The Pillow modes whose arrays hold grey or RGB values, unlike palette indices or CMYK."""


def is_image_collection(path: Path) -> bool:
    """Return whether `path` is a directory or has the suffix of a video."""
    return get_suffix(path.name) in VIDEO_SUFFIXES or path.is_dir()


def is_single_image(images: object) -> bool:
    """Return whether `images` is one image, whose rows would otherwise be taken for images."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    return isinstance(images, Image.Image) or len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)


def parse_image(image: object, parameter: str = "image") -> Path | Array:
    """Convert one image to a path or a numeric array. Error messages name `parameter`."""
    if isinstance(image, str | os.PathLike):
        if is_image_collection(path := parse_path(parameter, image)):
            raise InputError(
                f"{parameter} must be one image, but {path} is a directory or a video; "
                "Model.localize_each reads those"
            )
        return path
    if isinstance(image, Image.Image) and image.mode.split(";")[0] not in _ARRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    expected = "a path, or a numeric array of shape (height, width) or (height, width, 3 or 4)"
    try:
        array: Array = to_numpy(image)
    except TypeError, ValueError:
        raise make_argument_error(parameter, expected, image) from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise make_argument_error(parameter, expected, image)
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{parameter} must be {expected}; got the shape {np.shape(array)}")
    return array
