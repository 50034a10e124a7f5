"""Choosing the grid of patches to which an image is resized for a vision transformer."""

import math

from esslocal.utils.types import Size


def fit_grid_shape(size: Size, patch_count: int) -> tuple[int, int]:
    """Return the (rows, columns) of up to `patch_count` nearly square patches that cover an image.

    `size` is the image's (width, height).
    """
    width, height = size
    rows = min(max(round(math.sqrt(patch_count * height / width)), 1), patch_count)
    return rows, patch_count // rows
