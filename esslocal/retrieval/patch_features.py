"""Extracts a grid of DINOv2 features, one per patch, from an image. Needs the `deep` extra."""

import math

import numpy as np
from PIL import Image

from esslocal.backbones.patch_encoder import PatchEncoder
from esslocal.backbones.patch_grid import fit_grid_shape
from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.box_ops import clip_boxes_to_image
from esslocal.samples import Sample
from esslocal.utils.types import Array, Size

_PIXELS_PER_PATCH = 18
"""A patch's side in original pixels. Smaller patches resolve smaller objects, more slowly."""
_MIN_PATCH_COUNT = 441
"""A small image is enlarged to this number of patches."""
_MAX_PATCH_COUNT = 1000
"""This number of patches takes 195 KB in the index."""
_CROP_BOX_PATCHES = 11
"""The patches per side of a square box in its enlarged crop."""
_CROP_MAX_BOX_PATCHES = 40
"""The maximum number of patches along an elongated box in its crop."""
_CROP_CONTEXT_PATCHES = 3
"""The patches of context on each side of the box."""


def compute_grid_shape(size: Size) -> tuple[int, int]:
    """Return the (rows, columns) of nearly square patches for an image of (width, height)."""
    width, height = size
    patch_count = width * height // _PIXELS_PER_PATCH**2
    return fit_grid_shape(size, min(max(patch_count, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT))


class PatchExtractor:
    """The last layer of the DINOv2 model `name`, a directory or a Hugging Face Hub id."""

    def __init__(self, name: str, device: str = "auto") -> None:
        self._encoder = PatchEncoder(name, device)
        self.digest = self._encoder.digest

    def extract_image(self, sample: Sample, zoom: int = 1) -> Array:
        """Return (rows, columns, length) features, computed in `zoom` × `zoom` tiles."""
        rows, columns = compute_grid_shape(sample.size)
        image = Image.fromarray(sample.pixels(2 * PATCH_SIZE * zoom * max(rows, columns)))
        rgb = np.asarray(image.resize((zoom * columns * PATCH_SIZE, zoom * rows * PATCH_SIZE)))
        tile_rows = [
            np.hstack([self._encoder.encode_image(tile) for tile in np.split(strip, zoom, 1)])
            for strip in np.split(rgb, zoom)
        ]
        return np.vstack(tile_rows)

    def extract_crop(self, sample: Sample, box: Array) -> tuple[Array, Array]:
        """Return the features of an enlarged crop around `box`, and the box in their patches."""
        sides = box[2:] - box[:2]
        patch_side = max(
            math.sqrt(sides.prod()) / _CROP_BOX_PATCHES, sides.max() / _CROP_MAX_BOX_PATCHES
        )
        padding = _CROP_CONTEXT_PATCHES * patch_side * np.array([-1, -1, 1, 1])
        roi = clip_boxes_to_image(box + padding, sample.size)
        grid_size = np.maximum(np.rint((roi[2:] - roi[:2]) / patch_side), 1).astype(int)
        rgb = sample.pixels(math.ceil(2 * PATCH_SIZE * max(sample.size) / patch_side))
        decoded_size = np.tile(rgb.shape[1::-1], 2)
        decoded_roi = np.minimum(roi * decoded_size / np.tile(sample.size, 2), decoded_size)
        crop = Image.fromarray(rgb).resize(tuple(grid_size * PATCH_SIZE), box=tuple(decoded_roi))
        patch_box = (box - np.tile(roi[:2], 2)) * np.tile(grid_size / (roi[2:] - roi[:2]), 2)
        return self._encoder.encode_image(np.asarray(crop)), patch_box
