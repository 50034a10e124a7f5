"""Selection of the three bands of a multispectral image that are read as red, green and blue."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from esslocal.utils.errors import InputError, log
from esslocal.utils.types import Array

Bands = tuple[int, int, int]
"""The 0-based indices of the bands that are read as red, green and blue."""


def find_varying_bands(values: Array) -> set[int]:
    """Return the bands of (height, width, band_count) `values` that hold more than one value."""
    is_varying = np.fmin.reduce(values, (0, 1)) < np.fmax.reduce(values, (0, 1))
    return set(np.flatnonzero(is_varying).tolist())


def choose_bands(band_count: int, varying_bands: Collection[int]) -> Bands:
    """Choose the first three of `band_count` bands, preferring `varying_bands` to constant ones."""
    chosen = sorted(sorted(range(band_count), key=lambda band: band not in varying_bands)[:3])
    warn_unused_bands(band_count, tuple(chosen))
    return chosen[0], chosen[1], chosen[-1]


def select_bands(values: Array, bands: Sequence[int]) -> Array:
    """Return the `bands` of (height, width, band_count) `values`."""
    if max(bands) >= values.shape[2]:
        raise InputError(
            f"the image has {values.shape[2]} bands, and the model reads band {max(bands) + 1}"
        )
    return values[..., list(bands)]


@cache
def warn_unused_bands(band_count: int, bands: tuple[int, ...]) -> None:
    """Warn, once per process, if `bands` omits any of an image's `band_count` bands."""
    if len(set(bands)) < band_count:
        log.warning(
            "images with %d bands are read from %s %s only; to use others, save them as the "
            "first three bands",
            band_count,
            "bands" if len(bands) > 1 else "band",
            ", ".join(str(band + 1) for band in bands),
        )
