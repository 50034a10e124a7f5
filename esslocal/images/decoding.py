"""Decoding of image files and arrays to uint8 RGB."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from esslocal.box_ops import fit_size
from esslocal.images.bands import Bands, choose_bands, find_varying_bands, select_bands
from esslocal.images.files import SUPPORTED_FORMATS, TOO_LARGE_MESSAGE, Page, open_pages
from esslocal.images.value_range import (
    Decoding,
    ExifMode,
    convert_to_uint8,
    estimate_value_range,
    flatten_alpha,
    merge_value_ranges,
)
from esslocal.utils import limits
from esslocal.utils.errors import InputError, log
from esslocal.utils.paths import IMAGE_SUFFIXES, filter_by_suffix, list_files, sample_evenly
from esslocal.utils.types import Array, Size

_UINT8_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".webp", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif"),
)
_JPEG_DOWNSCALE_MIN_PIXELS = 25_000_000
"""A larger JPEG is downscaled by the decoder, if the caller sets `max_side`."""
_MAX_RANGE_IMAGES = 64
"""The images sampled to fit a value range. More catch rare extremes, but slow every command."""
_DEFAULT_DECODING = Decoding()


def read_image(
    path: Path,
    labelled_size: Size | None = None,
    max_side: int | None = None,
    decoding: Decoding = _DEFAULT_DECODING,
) -> tuple[Array, Size]:
    """Read an image file, or the first page of a stack.

    Parameters
    ----------
    labelled_size
        The (width, height) in the image's annotation. It can show that an image with an EXIF
        orientation tag was labelled as stored, not upright.
    max_side
        The maximum width and height of the result, in pixels. A larger image is downscaled.
    decoding
        How values are converted to uint8. Pass the model's.

    Returns
    -------
    A uint8 RGB array of shape (height, width, 3), and the (width, height) before downscaling.
    """
    with open_pages(path) as pages:
        return decode_page(next(pages), labelled_size, max_side, decoding)


def decode_page(
    page: Page, labelled_size: Size | None, max_side: int | None, decoding: Decoding
) -> tuple[Array, Size]:
    """Decode a page from `open_pages`. The other parameters and the result are as `read_image`."""
    size, apply_exif = _resolve_orientation(page, labelled_size, decoding.exif)
    if max_side and size[0] * size[1] > _JPEG_DOWNSCALE_MIN_PIXELS:
        _reduce_jpeg_scale(page, "RGB", fit_size(page.size, 2 * max_side))
    decoded = _decode_pixels(page, apply_exif, decoding)
    return _resize_to_rgb(decoded, fit_size(size, max_side), decoding), size


def decode_array(
    array: Array, max_side: int | None = None, decoding: Decoding = _DEFAULT_DECODING
) -> tuple[Array, Size]:
    """Convert a grey, RGB or RGBA `array` as `read_image` converts a file with the same pixels."""
    if decoding.bands and np.ndim(array) == 3 and np.shape(array)[2] not in (1, 3):
        array = select_bands(np.asarray(array), decoding.bands)
    image = _to_uint8_image(_validate_array(array), decoding)
    return _resize_to_rgb(image, fit_size(image.size, max_side), decoding), image.size


def fit_decoding(images: Sequence[Path | Array], exif: ExifMode = "auto") -> Decoding:
    """Fit the bands and the value range of the training `images`, files or arrays.

    The range is None if all are 8-bit. At most 64 files are opened, and no JPEG.
    Unreadable files are skipped.
    """

    def can_exceed_8_bits(image: Path | Array) -> bool:
        if isinstance(image, Path):
            return image.suffix.lower() not in _UINT8_SUFFIXES
        return np.asarray(image).dtype not in (np.uint8, bool)

    sample = sample_evenly([*filter(can_exceed_8_bits, images)], _MAX_RANGE_IMAGES)
    bands = _fit_bands([image for image in sample if isinstance(image, Path)])
    ranges = []
    for image in sample:
        with suppress(InputError):
            if isinstance(image, Path):
                with open_pages(image) as pages:
                    values = _read_values(next(pages), Decoding(bands=bands))
            else:
                values = _validate_array(image)
            if values is not None and values.dtype != np.uint8:
                ranges.append(estimate_value_range(_drop_alpha(values)))
    value_range = merge_value_ranges(ranges)
    # 8-bit datasets keep version 2, and so their cache keys.
    return Decoding(value_range, exif, 3 if value_range or bands else 2, bands)


def _fit_bands(paths: Sequence[Path]) -> Bands | msgspec.UnsetType:
    """Choose among the bands that all multispectral files of `paths` have, if there are any."""
    band_counts, varying_bands = [], set[int]()
    for path in paths:
        with suppress(InputError), open_pages(path) as pages:
            page = next(pages)
            values = None if isinstance(page, Image.Image) else page.read_unassigned_bands()
            if values is not None:
                band_counts.append(values.shape[2])
                varying_bands |= find_varying_bands(values)
    return choose_bands(min(band_counts), varying_bands) if band_counts else msgspec.UNSET


def read_image_size(
    path: Path,
    labelled_size: Size | None = None,
    decoding: Decoding = _DEFAULT_DECODING,
    warn_of_pages: bool = False,
) -> Size:
    """Return the (width, height) that `read_image` would, from the file's header alone.

    `warn_of_pages` logs a warning if the file has pages that `read_image` does not read.
    """
    with open_pages(path) as pages:
        size = _resolve_orientation(next(pages), labelled_size, decoding.exif)[0]
        if warn_of_pages:
            _check_remaining_pages(path, pages)
        return size


def try_read_image_size(path: Path, decoding: Decoding = _DEFAULT_DECODING) -> Size | None:
    """Return `read_image_size`, or None for an unreadable file, which a later stage reports."""
    with suppress(InputError):
        return read_image_size(path, None, decoding)
    return None


def verify_image(
    path: Path, labelled_size: Size | None = None, decoding: Decoding = _DEFAULT_DECODING
) -> Size:
    """Return the size, or raise the error, that `read_image` would. JPEGs decode at 1/8 scale."""
    with open_pages(path) as pages:
        size = _resolve_orientation(image := next(pages), labelled_size, decoding.exif)[0]
        _reduce_jpeg_scale(image, "L", (1, 1))
        _resize_to_rgb(_decode_pixels(image, False, decoding), (1, 1), decoding)
        _check_remaining_pages(path, pages)
        return size


def read_thumbnail(path: Path, side: int) -> Array:
    """Read an upright uint8 grey thumbnail of shape (side, side), at a reduced JPEG scale."""
    with open_pages(path) as pages:
        apply_exif = _resolve_orientation(image := next(pages), None, "upright")[1]
        _reduce_jpeg_scale(image, "RGB", (8 * side, 8 * side))
        decoded = _decode_pixels(image, apply_exif, _DEFAULT_DECODING)
        rgb = _resize_to_rgb(decoded, (side, side), _DEFAULT_DECODING)
    return np.asarray(Image.fromarray(rgb).convert("L"))


def is_orientation_ambiguous(path: Path, labelled_size: Size | None) -> bool:
    """Return whether EXIF reorients the image and `labelled_size` cannot show if labels follow."""
    with open_pages(path) as pages:
        size, apply_exif = _resolve_orientation(image := next(pages), None, "upright")
        return apply_exif and (size == image.size or not labelled_size)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths` and the images under its directories, sorted and deduplicated."""
    image_paths: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory; check the path")
        if not path.is_dir():
            image_paths.add(path)
        elif names := filter_by_suffix(list_files(path), *IMAGE_SUFFIXES):
            image_paths.update(path / name for name in names)
        else:
            formats = ", ".join(SUPPORTED_FORMATS)
            raise InputError(f"{path}: holds no images; the supported formats are {formats}")
    return sorted(image_paths)


def _check_remaining_pages(path: Path, pages: Iterator[Page]) -> None:
    if remaining_count := sum(1 for _ in pages):
        warn_unused_pages(path, remaining_count + 1)


@lru_cache(maxsize=1024)
def warn_unused_pages(path: Path, page_count: int) -> None:
    """Log, once for each file, that only the first of its `page_count` pages is read."""
    log.warning(
        "%s: only the first of %d pages is read; save each page as its own file to use the others",
        path,
        page_count,
    )


def _reduce_jpeg_scale(image: Page, mode: str, min_size: Size) -> None:
    if isinstance(image, Image.Image) and image.format in ("JPEG", "MPO"):
        image.draft(mode, min_size)


def _resolve_orientation(
    image: Page, labelled_size: Size | None, exif: ExifMode
) -> tuple[Size, bool]:
    """Return the image's size after orientation, and whether to apply its EXIF orientation."""
    if not isinstance(image, Image.Image) or exif == "stored":  # A TIFF page is always upright.
        return image.size, False
    # The base method reads only the header; PNG's override would decode every pixel.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    if orientation not in (5, 6, 7, 8) or image.width == image.height:
        return image.size, orientation in range(2, 9)
    if exif == "auto" and labelled_size and tuple(labelled_size) == image.size:
        return image.size, False
    return (image.height, image.width), True


def _decode_pixels(page: Page, apply_exif: bool, decoding: Decoding) -> Image.Image:
    """Decode a page to 8 bits per channel."""
    if not isinstance(page, Image.Image):
        return _to_uint8_image(page.read_values(decoding), decoding)
    image = page
    if (values := _read_values(page, decoding)) is not None:
        image = _to_uint8_image(values, decoding)
        image.getexif().update(Image.Image.getexif(page))
    image.load()
    return ImageOps.exif_transpose(image) if apply_exif else image


def _read_values(page: Page, decoding: Decoding) -> Array | None:
    """Return (height, width, channels) values, or None for a page that Pillow reads as 8-bit."""
    if not isinstance(page, Image.Image):
        return page.read_values(decoding)
    if page.mode.startswith(("I", "F")):
        return np.atleast_3d(np.asarray(page))
    # Pillow keeps only the high byte of 16-bit colour, which makes 12-bit images nearly black.
    if decoding.version == 1 or page.format != "PNG" or page.tell():
        return None
    if isinstance(page, ImageFile.ImageFile) and ";16" in str(page.tile):
        import imagecodecs

        return np.atleast_3d(imagecodecs.png_decode(Path(os.fsdecode(page.filename)).read_bytes()))
    return None


def _validate_array(array: Array) -> Array:
    """Check the shape of a caller's image, and return it as (height, width, channels)."""
    array = np.asarray(array)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] > 4 or not array.size:
        raise InputError(
            "an image must have shape (height, width) or (height, width, 3 or 4); "
            f"got {array.shape}"
        )
    if array.shape[0] * array.shape[1] > limits.MAX_IMAGE_PIXELS:
        raise InputError(f"the image of shape {array.shape} is {TOO_LARGE_MESSAGE}")
    return np.atleast_3d(array)


def _drop_alpha(values: Array) -> Array:
    return values[..., :3] if values.shape[2] > 2 else values[..., 0]


def _to_uint8_image(values: Array, decoding: Decoding) -> Image.Image:
    image = Image.fromarray(convert_to_uint8(_drop_alpha(values), decoding))
    if values.shape[2] in (2, 4) and decoding.version > 1:
        image.putalpha(Image.fromarray(convert_to_uint8(values[..., -1], _DEFAULT_DECODING)))
    return image


def _resize_to_rgb(image: Image.Image, size: Size, decoding: Decoding) -> Array:
    if decoding.version > 1 and image.has_transparency_data:
        image = flatten_alpha(image)
    image.info.pop("transparency", None)
    if image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    return np.array(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3).convert("RGB"))
