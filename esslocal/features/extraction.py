"""Feature extraction: sampling points in an image, and computing a descriptor at each."""

import zlib
from typing import NamedTuple

import cv2
import numpy as np

from esslocal.backbones import huggingface
from esslocal.features import colour, gradients, surf, texture
from esslocal.features.settings import FeatureConfig
from esslocal.utils.types import Array

_MIN_IMAGE_SIDE = 8
"""An image with a shorter side, in pixels, has no features."""
_PATCH_DESCRIPTORS = {
    "surf": surf.describe_patches,
    "gradients": gradients.describe_patches,
    "colour": colour.describe_patches,
    "texture": texture.describe_patches,
}


class LocalFeatures(NamedTuple):
    """The points of one feature type in one image, with their descriptors."""

    xy: Array
    """(n, 2) coordinates in pixels, sorted by y."""
    descriptors: Array
    """(n, length), or (rows, columns, length) if the feature type is a single grid."""

    @property
    def flat_descriptors(self) -> Array:
        """The descriptors as (n, length)."""
        return self.descriptors.reshape(len(self.xy), self.descriptors.shape[-1])


_NO_FEATURES = LocalFeatures(np.empty((0, 2), np.float32), np.empty((0, 0), np.float16))


def resize_to_working_size(rgb: Array, long_side: int, enlarge: bool) -> Array:
    """Upscale `rgb` to `long_side` pixels if `enlarge`. Decoding has already downscaled it."""
    height, width = rgb.shape[:2]
    scale = long_side / max(height, width)
    if not enlarge or scale == 1 or min(height, width) < _MIN_IMAGE_SIDE:
        return rgb
    size = round(width * scale), round(height * scale)
    return cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC)


def compute_descriptors(rgb: Array, config: FeatureConfig, device: str) -> LocalFeatures:
    """Extract one feature type from a (height, width, 3) uint8 image.

    Descriptors are rounded to float16, as in the cache, so that caching changes no result.
    `device` is where a backbone runs; the other descriptors always use the CPU.
    """
    if min(rgb.shape[:2]) < _MIN_IMAGE_SIDE or _is_uniform(rgb):
        return _NO_FEATURES
    if config.is_gridded:
        if config.descriptor == "backbone":
            weights = config.model, config.revision, config.digest
            grid = huggingface.load_backbone(*weights, device).encode_image(rgb)
        else:
            grid = gradients.compute_hog(rgb, config.step)
        xy = _compute_cell_centres(rgb, *grid.shape[1::-1]).astype(np.float32)
        return LocalFeatures(xy, grid.astype(np.float16)) if len(xy) else _NO_FEATURES
    xy, descriptors = _compute_patch_descriptors(rgb, config)
    if not len(xy):
        return _NO_FEATURES
    order = np.argsort(xy[:, 1], kind="stable")
    return LocalFeatures(xy[order].astype(np.float32), descriptors.astype(np.float16)[order])


def _is_uniform(rgb: Array) -> bool:
    return bool((rgb[::16, ::16] == rgb[0, 0]).all() and (rgb == rgb[0, 0]).all())


def _compute_cell_centres(rgb: Array, column_count: int, row_count: int) -> Array:
    x = (np.arange(column_count) + 0.5) * (rgb.shape[1] / column_count)
    y = (np.arange(row_count) + 0.5) * (rgb.shape[0] / row_count)
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def _compute_patch_descriptors(rgb: Array, config: FeatureConfig) -> tuple[Array, Array]:
    """Return (n, 2) points, with the image's corner as the origin, and (n, length) descriptors."""
    grey = colour.normalize_to_grey(rgb, config.clip)
    if config.sampling == "keypoints":
        xy, filter_sizes, _, descriptors = surf.detect_and_describe(grey, config.threshold)
        if config.descriptor == "surf":
            return xy + 0.5, descriptors
        size_indices = np.abs(np.log(2.8 * filter_sizes[:, None] / config.sizes)).argmin(axis=1)
        xy, sizes = xy + 0.5, np.array(config.sizes)[size_indices]
    else:
        xy, sizes = _sample_patches(rgb, config)
    image = rgb if config.descriptor == "colour" else grey
    return xy, _PATCH_DESCRIPTORS[config.descriptor](image, xy - 0.5, sizes)


def _sample_patches(rgb: Array, config: FeatureConfig) -> tuple[Array, Array]:
    """Return the centres and sides of a grid of patches per size, or of as many random ones."""
    image_size = np.array(rgb.shape[1::-1])
    grids = [
        _compute_cell_centres(rgb, *np.maximum(1, np.rint(image_size / step)).astype(int))
        for step in config.compute_grid_steps()
    ]
    xy = np.concatenate(grids)
    if config.sampling == "random":
        xy = np.random.default_rng(zlib.crc32(rgb.tobytes())).random(xy.shape) * image_size
    return xy, np.repeat(config.sizes, [len(grid) for grid in grids])
