"""Converts a decoded video frame to the uint8 RGB image that a player displays."""

from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from esslocal.images.decoding import decode_array
from esslocal.images.value_range import Decoding
from esslocal.utils.types import Array

_UNSPECIFIED_COLORSPACE = 2
"""FFmpeg's AVCOL_SPC_UNSPECIFIED."""
_MIN_HD_WIDTH = 1280
_MAX_SD_HEIGHT = 576
_RIGHT_ANGLE_TOLERANCE = 0.01
"""The largest sine of an angle from an axis at which the display matrix needs no interpolation."""


class DisplayGeometry(NamedTuple):
    """The transform from a video's stored pixels to its displayed pixels."""

    sample_aspect_ratio: Fraction
    matrix: Array
    """The (2, 2) rotation and reflection that maps a row vector (x, y) to the display."""

    @classmethod
    def from_frame(cls, frame: Any, sample_aspect_ratio: Fraction) -> DisplayGeometry:
        """Read the display matrix of a stream's first PyAV `frame`."""
        matrix = np.eye(2)
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
            stored = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].astype(float)
            if np.linalg.det(stored):  # The demuxer reports any scaling as the aspect ratio.
                matrix = stored / np.linalg.norm(stored, axis=1, keepdims=True)
        return cls(sample_aspect_ratio, matrix)

    def transform_image(self, rgb: Array) -> Array:
        """Stretch `rgb` horizontally to square pixels, and then apply the display matrix."""
        height, stored_width = rgb.shape[:2]
        if (width := max(round(stored_width * self.sample_aspect_ratio), 1)) != stored_width:
            rgb = np.array(Image.fromarray(rgb).resize((width, height), Image.Resampling.BICUBIC))
        if (np.abs(self.matrix).min(axis=1) > _RIGHT_ANGLE_TOLERANCE).any():
            return self._warp_image(rgb)
        if abs(self.matrix[0, 0]) < abs(self.matrix[0, 1]):
            rgb = rgb.swapaxes(0, 1)
        column_step, row_step = np.where(self.matrix.sum(axis=0) < 0, -1, 1)
        return np.ascontiguousarray(rgb[::row_step, ::column_step])

    def _warp_image(self, rgb: Array) -> Array:
        """Apply an oblique matrix about the centre, on a canvas that holds the whole frame."""
        size = np.array(rgb.shape[1::-1])
        display_size = np.rint(size @ np.abs(self.matrix)).astype(int)
        inverse = np.linalg.inv(self.matrix)
        coefficients = np.column_stack([inverse.T, (size - display_size @ inverse) / 2])
        warped = Image.fromarray(rgb).transform(
            tuple(display_size.tolist()),
            Image.Transform.AFFINE,
            coefficients.ravel().tolist(),
            Image.Resampling.BICUBIC,
        )
        return np.array(warped)


def convert_to_rgb(frame: Any, decoding: Decoding) -> Array:
    """Convert a PyAV `frame` to uint8 RGB, as an image file with the same values is converted."""
    components = frame.format.components
    bit_depth = max(component.bits for component in components)
    is_grey = len(components) == 1 and not (frame.format.has_palette or frame.format.is_bayer)
    has_alpha = any(component.is_alpha for component in components)
    decoding = msgspec.structs.replace(decoding, bands=msgspec.UNSET)  # A fourth channel is alpha.
    options = {"src_color_range": frame.color_range}
    is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    if frame.colorspace == _UNSPECIFIED_COLORSPACE and is_hd and not frame.format.is_rgb:
        options["src_colorspace"] = "ITU709"
    # 10-bit and 12-bit YUV is ordinary footage, whereas grey or RGB may hold a sensor's counts.
    has_counts = bit_depth > 8 and (is_grey or frame.format.is_rgb) and decoding.range is not None
    if bit_depth < 16 and not has_counts:
        values = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", **options)
        return decode_array(values, None, decoding)[0] if has_alpha else np.asarray(values)
    if is_grey or frame.format.name.startswith("gbr"):  # Planar formats are read unconverted.
        values = frame.to_ndarray()
    else:
        values = frame.to_ndarray(format="rgba64le" if has_alpha else "rgb48le", **options)
        bit_depth = 16
    if bit_depth < 16 and decoding.range and decoding.range[1] > 2 ** (bit_depth + 1):
        values = values << (16 - bit_depth)  # The training images were scaled to 16 bits.
    return decode_array(values, None, decoding)[0]
