"""Conversion of pixel values of any bit depth to uint8, and the settings that a model stores."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from PIL import Image, ImageStat

from esslocal.images.bands import Bands
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

ExifMode = Literal["auto", "upright", "stored"]
ValueRange = tuple[float, float]

_CLIP_FRACTION = 1e-4
"""The fraction of pixels clipped at each end. More rejects hot pixels but flattens tiny objects."""
_RANGE_SAMPLE_SIZE = 2**18
"""The number of values sampled to estimate an image's range. More is slower and hardly better."""
_MAX_GREY_ON_WHITE = 200
"""A transparent image with a higher mean grey level would vanish on white, so it goes on black."""


class Decoding(msgspec.Struct, frozen=True):
    """How an image's stored values are converted to uint8 RGB. The defaults suit 8-bit images.

    The fields are serialized in model files and cache keys.
    """

    range: ValueRange | None = None
    """The values mapped to 0 and 255 in an image that is not 8-bit. None estimates per image."""
    exif: ExifMode = "auto"
    """Whether to apply EXIF orientation. `auto` does unless the labelled size contradicts it."""
    version: Literal[1, 2, 3] = 2
    """1 drops alpha and scales by dtype alone, as format-1 models were trained. 3 marks a `range`
    or `bands` that was fitted to TIFF samples as their tags define them."""
    bands: Bands | msgspec.UnsetType = msgspec.UNSET
    """The bands read from a multispectral image. If unset, it is not serialized."""

    @property
    def ignores_tiff_tags(self) -> bool:
        """Whether the model was trained on multi-band TIFF as grey, and WhiteIsZero as stored."""
        return self.version == 1 or (self.version == 2 and self.range is not None)


FORMAT_1_DECODING = Decoding(version=1)


def convert_to_uint8(values: Array, decoding: Decoding) -> Array:
    """Scale grey or colour `values` of any real dtype to uint8. NaN (no data) becomes 0.

    An image that would become uniform is stretched over its own range instead. That applies if it
    lies entirely outside `decoding.range`, or if that is None and the image's range is narrow.
    """
    if values.dtype == np.uint8:
        return values
    if decoding.version == 1 or values.dtype.kind == "b":
        return _scale_by_dtype(values)
    minimum, maximum = _compute_finite_range(values)
    if decoding.range:
        low, high = decoding.range
        if values.dtype.kind == "f" and minimum >= 0 and maximum <= 1 and high - low > 64:
            return _scale_by_dtype(np.nan_to_num(values))  # The caller normalized it to [0, 1].
        in_range = minimum <= high and maximum >= low
        return _scale_by_range(values, decoding.range if in_range else estimate_value_range(values))
    is_narrow = (_is_uint16(values) or maximum >= 512) and 0 < maximum - minimum < 2**12
    if minimum > -0.5 and maximum < 2**16 and not is_narrow:
        return _scale_by_dtype(np.nan_to_num(values, posinf=maximum, neginf=minimum))
    return _scale_by_range(values, estimate_value_range(values))


def estimate_value_range(values: Array) -> ValueRange:
    """Estimate one image's (low, high), ignoring outliers and a no-data value such as -9999."""
    minimum, maximum = _compute_finite_range(values)
    sample = values.ravel()[:: values.size // _RANGE_SAMPLE_SIZE | 1].astype(np.float64)
    if (interior := sample[(minimum < sample) & (sample < maximum)]).size:
        low, high = np.quantile(interior, [_CLIP_FRACTION, 1 - _CLIP_FRACTION]).tolist()
        if 0 < high - low < (maximum - minimum) / 2:
            return low, high
    return minimum, maximum


def merge_value_ranges(ranges: Sequence[ValueRange]) -> ValueRange | None:
    """Merge per-image `ranges` into one for a dataset. Return None if every image is constant.

    The result is 0 to 1, 255 or 65535 if the images cover over half of that. Otherwise it is
    rounded outwards, so that adding an image rarely changes it and invalidates cached features.
    """
    if not (ranges := [(low, high) for low, high in ranges if low < high]):
        return None
    lows, highs = np.transpose(ranges)
    low = float(np.quantile(lows, 0.02, method="lower"))
    high = float(np.quantile(highs, 0.98, method="higher"))
    for full_scale in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= full_scale and high - low > full_scale / 2:
            return 0.0, full_scale
    step = 2.0 ** math.floor(math.log2((high - low) / 8))
    return math.floor(low / step) * step, math.ceil(high / step) * step


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite a transparent image over white or, if it is nearly white itself, over black."""
    alpha = (image := image.convert("RGBA")).getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == max_alpha:  # A constant alpha channel, even of 0, carries no information.
        return image.convert("RGB")
    is_bright = ImageStat.Stat(image.convert("L"), alpha).mean[0] > _MAX_GREY_ON_WHITE
    composite = Image.new("RGB", image.size, "black" if is_bright else "white")
    composite.paste(image, mask=alpha)
    return composite


def _is_uint16(values: Array) -> bool:
    return values.dtype.kind == "u" and values.itemsize == 2


def _compute_finite_range(values: Array) -> ValueRange:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if values.dtype.kind not in "biuf" or not finite.size:
        raise InputError(
            f"pixel values must be real numbers, at least one of them finite; got {values.dtype}"
        )
    return float(finite.min()), float(finite.max())


def _scale_by_range(values: Array, value_range: ValueRange) -> Array:
    low, high = value_range
    shifted = np.clip(values.astype(np.result_type(values, np.float32)), low, high) - low
    return np.asarray(np.rint(np.nan_to_num(shifted * (255 / (high - low or 1)))), np.uint8)


def _scale_by_dtype(values: Array) -> Array:
    """Scale uint16 from its full range, and others from 0 to 1, 255 or 65535, as their maximum."""
    if _is_uint16(values):
        return np.asarray(values >> 8, np.uint8)
    if values.dtype.kind not in "biuf" or not -0.5 < values.min() <= values.max() < 2**16:
        raise InputError("pixel values must be numbers from 0 to 1, to 255 or to 65535")
    maximum = values.max()
    scale = 255 if values.dtype.kind in "bf" and maximum < 2 else 1 if maximum < 512 else 1 / 257
    return np.asarray(np.clip(np.rint(values * np.float32(scale)), 0, 255), np.uint8)
