"""A record of where an image came from, through which detections can read it again to plot it."""

import io
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from esslocal.images.decoding import decode_array, read_image
from esslocal.images.discovery import read_sequence_frames
from esslocal.images.value_range import Decoding
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

_MAX_PREVIEW_SIDE = 640
"""A larger preview is sharper, and takes more time and memory for each array."""


@dataclass(eq=False)
class ImageOrigin:
    """An image file, a frame of a video or stack, or an array."""

    size: Size
    """The original (width, height)."""
    path: Path | None = None
    frame: int | None = None
    """The 0-based index of the frame in the file at `path`."""
    time: float | None = None
    """The frame's time, in seconds since the first frame."""
    decoding: Decoding = field(default_factory=Decoding, repr=False)
    pixels: Array | bytes | None = field(default=None, repr=False)
    """The image, or a JPEG preview of it. It takes precedence over `path`."""

    @classmethod
    def from_preview(cls, array: Array, decoding: Decoding) -> ImageOrigin:
        """Keep only a small JPEG of `array`, which the caller may then modify or release."""
        height, width = array.shape[:2]
        step = -(-max(height, width) // _MAX_PREVIEW_SIDE)
        rgb, _ = decode_array(array[::step].take(np.arange(0, width, step), axis=1), None, decoding)
        Image.fromarray(rgb).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        return cls((width, height), pixels=jpeg.getvalue())

    def read_pixels(self, max_side: int) -> Array:
        """Return the image as uint8 RGB, shrunk to a long side of at most `max_side` pixels."""
        if isinstance(self.pixels, bytes):
            return decode_array(np.asarray(Image.open(io.BytesIO(self.pixels))), max_side)[0]
        if self.pixels is not None:
            return decode_array(self.pixels, max_side, self.decoding)[0]
        if self.path is None:
            raise InputError("the arrays of an iterator are not kept; call plot(image)")
        if self.frame is None:
            return read_image(self.path, self.size, max_side, self.decoding)[0]
        # With this stride, only the first frame and the requested one are converted to RGB.
        for frame in islice(read_sequence_frames(self.path, self.frame or 1, self.decoding), 2):
            if frame.number == self.frame:
                return decode_array(frame.rgb, max_side)[0]
        raise InputError(f"{self.path}: no longer has frame {self.frame}; call plot(image)")
