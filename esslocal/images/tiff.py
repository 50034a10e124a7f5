"""Reads TIFF files with tifffile, and interprets their samples as each page's tags specify."""

from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from lxml import etree
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from esslocal.images.bands import select_bands, warn_unused_bands
from esslocal.images.pillow_limit import disable_pillow_limit
from esslocal.images.value_range import Decoding, convert_to_uint8
from esslocal.utils import limits
from esslocal.utils.types import Array, Size

_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class TiffPage:
    """One page of a TIFF file. Its pixels are decoded on demand, while the file is open."""

    def __init__(self, page: Any) -> None:
        self._page = page
        self._orientation = int(page.tags.valueof("Orientation", 1))
        if page.imagedepth > 1:
            raise ValueError(f"ImageDepth is {page.imagedepth}; save the slices as pages")
        if page.imagewidth * page.imagelength > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        if page.size > limits.MAX_IMAGE_SAMPLES:
            raise ValueError(f"over the limit of {limits.MAX_IMAGE_SAMPLES:,} values in all bands")
        size = page.imagewidth, page.imagelength
        self.size: Size = size[::-1] if self._orientation in (5, 6, 7, 8) else size
        """The (width, height) after orientation."""

    def read_values(self, decoding: Decoding) -> Array:
        """Return upright (height, width, channels) values: grey or RGB, and then any alpha."""
        if not self._is_decoded_by_tifffile():
            return self._read_with_pillow()
        colour, alpha = self._split_samples(decoding)
        if self._page.photometric == PHOTOMETRIC.PALETTE:
            colormap = self._page.colormap.T  # Some writers store 8-bit entries.
            colour = (colormap >> 8 * (colormap.max() > 255)).astype(np.uint8)[colour[..., 0]]
        elif self._page.photometric == PHOTOMETRIC.SEPARATED:
            inks = convert_to_uint8(colour[..., :4], Decoding(version=1))
            colour = np.asarray(Image.frombytes("CMYK", self.size, inks.tobytes()).convert("RGB"))
        elif colour.shape[2] > 1:
            colour = self._reduce_bands(colour, decoding)
        if alpha is None:
            return colour
        if alpha.dtype != colour.dtype:
            alpha = convert_to_uint8(alpha, Decoding(version=1))
        return np.dstack([colour, alpha])

    def read_unassigned_bands(self) -> Array | None:
        """Return the bands of a multispectral page, or None if the tags assign its colours."""
        if self._page.samplesperpixel == 1 or self._find_declared_bands():
            return None
        bands = self._split_samples(Decoding())[0]
        return bands if bands.shape[2] > 1 else None

    def _is_decoded_by_tifffile(self) -> bool:
        page = self._page
        if page.compression == COMPRESSION.OJPEG:
            return False
        if page.photometric == PHOTOMETRIC.YCBCR:  # Only the JPEG codec converts it to RGB.
            return bool(page.compression == COMPRESSION.JPEG and page.planarconfig == 1)
        colour_photometrics = PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED
        return page.photometric in _GREY_PHOTOMETRICS + colour_photometrics

    def _read_with_pillow(self) -> Array:
        """Decode YCbCr, CIELAB or old-style JPEG, for which tifffile has no conversion to RGB."""
        page = self._page
        with (
            suppress(UnidentifiedImageError),
            disable_pillow_limit(),
            Image.open(page.parent.filehandle.path, formats=["TIFF"]) as image,
        ):
            image.seek(page.index)
            return np.asarray(image.convert("RGB"))
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"PhotometricInterpretation {name} is not supported; convert it to RGB")

    @cached_property
    def _samples(self) -> Array:
        """The upright (height, width, samples) values, with under 8 bits scaled to uint8."""
        page = self._page
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        if samples.dtype == bool:
            samples = samples.astype(np.uint8)
        if np.max(page.bitspersample) < 8 and page.photometric != PHOTOMETRIC.PALETTE:
            scale = 255 / (2 ** np.max(page.bitspersample) - 1)
            samples = np.rint(np.arange(256) * scale).clip(0, 255).astype(np.uint8)[samples]
        if self._orientation in (5, 6, 7, 8):
            samples = samples.swapaxes(0, 1)
        row_step = -1 if self._orientation in (3, 4, 7, 8) else 1
        column_step = -1 if self._orientation in (2, 3, 6, 7) else 1
        return np.asarray(samples[::row_step, ::column_step])

    def _split_samples(self, decoding: Decoding) -> tuple[Array, Array | None]:
        """Return the colour bands, not premultiplied and with 0 as black, and any alpha band."""
        page, colour, alpha = self._page, self._samples, None
        extra_samples = tuple(page.extrasamples)
        ignores_tags = decoding.ignores_tiff_tags and colour.dtype != np.uint8
        if ignores_tags and colour.dtype == np.int16 and page.samplesperpixel == 2:
            colour = colour >> 8  # The model's range was fitted to the high bytes.
        is_format_1_uint16 = decoding.version == 1 and colour.dtype == np.uint16
        is_rgb = page.photometric == PHOTOMETRIC.RGB
        if page.samplesperpixel == 4 and not any(extra_samples):
            was_rgba = ignores_tags and (is_rgb or colour.dtype.kind == "f")
            if was_rgba or (is_rgb and not extra_samples):
                extra_samples = (EXTRASAMPLE.UNASSALPHA,)
        for index, meaning in enumerate(extra_samples, colour.shape[2] - len(extra_samples)):
            if meaning in _ALPHA_SAMPLES:
                colour, alpha = np.delete(colour, index, 2), colour[..., index]
                if ignores_tags and colour.shape[2] == 1:
                    alpha = None
                elif meaning == EXTRASAMPLE.ASSOCALPHA and not ignores_tags:
                    colour = _divide_by_alpha(colour, alpha, self._get_full_scale())
                elif meaning == EXTRASAMPLE.ASSOCALPHA and is_format_1_uint16:
                    colour, alpha = (colour >> 8).astype(np.uint8), (alpha >> 8).astype(np.uint8)
                    colour = _divide_by_alpha(colour, alpha, 255) * (alpha > 0)[..., None]
                break
        if page.photometric == PHOTOMETRIC.MINISWHITE and not ignores_tags:
            colour = ~colour if colour.dtype.kind == "i" else self._get_full_scale() - colour
        return colour, alpha

    def _get_full_scale(self) -> int:
        if (kind := self._samples.dtype.kind) == "f":
            return 1
        return int(2 ** (max(self._page.bitspersample, 8) - (kind == "i")) - 1)

    def _reduce_bands(self, colour: Array, decoding: Decoding) -> Array:
        """Reduce two or more bands to RGB, or to grey."""
        page, band_count = self._page, colour.shape[2]
        if decoding.ignores_tiff_tags and page.photometric in _GREY_PHOTOMETRICS:
            is_planar = page.planarconfig == PLANARCONFIG.SEPARATE
            if is_planar or band_count == 2 or colour.dtype == np.uint8:
                return colour[..., :1]
            if colour.itemsize == 2 and band_count <= 4:
                return np.rint(colour[..., :3] @ _LUMA_WEIGHTS).astype(colour.dtype)[..., None]
        declared_bands = self._find_declared_bands()
        if decoding.bands and not declared_bands:
            return select_bands(colour, decoding.bands)
        bands = declared_bands or ((0, 1, 2) if band_count > 2 else (0,))
        warn_unused_bands(band_count, bands)
        return colour if bands == tuple(range(band_count)) else select_bands(colour, bands)

    def _find_declared_bands(self) -> tuple[int, ...] | None:
        """Return the red, green and blue bands, if the photometric or GDAL's tag assigns them."""
        if self._page.photometric not in _GREY_PHOTOMETRICS:
            return 0, 1, 2
        metadata = self._page.tags.valueof("GDAL_METADATA", "")
        with suppress(etree.XMLSyntaxError, KeyError, ValueError):
            root = etree.fromstring(metadata.encode(), etree.XMLParser(resolve_entities=False))
            items = root.iterfind("Item[@role='colorinterp']")
            band_by_colour = {str(item.text).lower(): item.attrib["sample"] for item in items}
            return tuple(int(band_by_colour[colour]) for colour in ("red", "green", "blue"))
        return None


def iter_pages(path: Path) -> Generator[TiffPage]:
    """Yield a file's pages, except for thumbnails, pyramid levels and transparency masks."""
    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise ValueError("the TIFF file has no pages")
        has_full_page = False
        for page in file.pages:
            if not ((page := page.aspage()).is_reduced or page.is_mask):
                has_full_page = True
                yield TiffPage(page)
        if not has_full_page:
            yield TiffPage(file.pages.first)


def _divide_by_alpha(colour: Array, alpha: Array, full_scale: int) -> Array:
    divisor = np.where(alpha > 0, alpha, full_scale)[..., None]
    straight = colour * float(full_scale) / divisor
    if colour.dtype.kind != "f":
        straight = np.minimum(straight, full_scale)
    return np.asarray(straight, colour.dtype)
