"""The bounding box of a COCO `segmentation`: polygons, or a run-length encoded (RLE) mask."""

import msgspec

from esslocal.formats.annotations.records import Corners, get_bounding_box
from esslocal.utils.types import Size

_FIRST_CHARACTER_CODE = 48
_BITS_PER_CHARACTER = 5
_CONTINUATION_BIT = 1 << _BITS_PER_CHARACTER
_SIGN_BIT = _CONTINUATION_BIT >> 1
_MAX_RUN_LENGTH_BITS = 64


class _RleMask(msgspec.Struct):
    size: tuple[int, int]
    """Height and width."""
    counts: list[int] | str
    """Alternating run lengths of background and object pixels, in column-major order."""


def compute_bounding_box(segmentation: msgspec.Raw, image_size: Size) -> Corners | None:
    """Return the bounding box of `segmentation`, or None if it is empty or of an unknown type.

    `image_size` is the stated (width, height), with zeros if there is none. Raises `ValueError`
    for an invalid RLE mask.
    """
    try:
        decoded = msgspec.json.decode(
            segmentation, type=_RleMask | list[_RleMask | list[float] | float], strict=False
        )
    except msgspec.DecodeError:
        return None
    parts = decoded if isinstance(decoded, list) else [decoded]
    flat_polygon = [part for part in parts if isinstance(part, float)]
    xs: list[float] = []
    ys: list[float] = []
    for part in (*parts, flat_polygon):
        points = _list_run_corners(part, image_size) if isinstance(part, _RleMask) else part
        if isinstance(points, list):
            xs += points[::2]
            ys += points[1::2]
    return get_bounding_box(xs, ys) if ys else None


def _list_run_corners(mask: _RleMask, image_size: Size) -> list[float]:
    """Return x, y, x, y of the bounding box of each run of object pixels, as one flat list."""
    height, width = mask.size
    if all(image_size) and (width, height) != image_size:
        raise ValueError(f"size is {[*mask.size]}, but the image's is {[*image_size[::-1]]}")
    lengths = _decompress_counts(mask.counts) if isinstance(mask.counts, str) else mask.counts
    if min(height, width, *lengths) < 0 or sum(lengths) > height * width:
        raise ValueError(f"counts are not run lengths of {height} x {width} pixels")
    corners: list[float] = []
    start = 0
    for index, length in enumerate(lengths):
        if index % 2 and length:
            left, top = divmod(start, height)
            last_column, last_row = divmod(start + length - 1, height)
            if last_column > left:  # The run wraps from the last row to the first.
                top, last_row = 0, height - 1
            corners += left, top, last_column + 1, last_row + 1
        start += length
    return corners


def _decompress_counts(text: str) -> list[int]:
    """Decode signed little-endian base-32 integers, one digit per character, to run lengths.

    From the fourth on, each integer is the difference from the run length two before it.
    """
    lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        code = ord(character) - _FIRST_CHARACTER_CODE
        if not 0 <= code < 2 * _CONTINUATION_BIT or bit_count > _MAX_RUN_LENGTH_BITS:
            raise ValueError(f"counts has the invalid character {character!r}")
        value += (code % _CONTINUATION_BIT) << bit_count
        bit_count += _BITS_PER_CHARACTER
        if not code & _CONTINUATION_BIT:
            if code & _SIGN_BIT:
                value -= 1 << bit_count
            lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
            value = bit_count = 0
    if bit_count:
        raise ValueError("counts is truncated")
    return lengths
