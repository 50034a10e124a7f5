"""Opens an image file with the library for its content, and reports failures as `InputError`."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageSequence, UnidentifiedImageError

from esslocal.images.pillow_limit import disable_pillow_limit
from esslocal.utils import limits
from esslocal.utils.errors import InputError

if TYPE_CHECKING:
    from esslocal.images.tiff import TiffPage

type Page = Image.Image | TiffPage
"""An image, a page of a stack or a frame of an animation, whose pixels are not decoded yet."""

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "JPEG2000", "AVIF")
SUPPORTED_FORMATS = (*_PILLOW_FORMATS, "TIFF", "HEIC")
TOO_LARGE_MESSAGE = (
    f"over the limit of {limits.MAX_IMAGE_PIXELS // 10**6} megapixels; scale it down"
)
_ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")
"""The further images of an MPO or HEIF file are previews or alternatives, not frames."""
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


@contextmanager
def open_pages(path: Path) -> Iterator[Iterator[Page]]:
    """Yield an iterator of a file's pages. Each page is valid until the next is requested.

    Failures, also while the caller decodes a page, become `InputError`.
    """
    try:
        with closing(_iter_pages(path)) as pages:
            yield pages
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {TOO_LARGE_MESSAGE}") from None
    except UnidentifiedImageError:
        cause = "in an unsupported image format" if path.stat().st_size else "empty"
        raise InputError(f"{path}: {cause}; save it as JPEG or PNG") from None
    except _MissingPluginError:
        raise InputError(
            f'{path}: HEIC needs the heif extra: run pip install ".[heif]" in the checkout'
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # The decoders raise many exception types for a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"{path}: cannot be read ({cause}); replace or remove it") from None


class _MissingPluginError(Exception):
    """The file is HEIF, and pillow-heif is not installed."""


def _iter_pages(path: Path) -> Generator[Page]:
    image: Image.Image | None
    try:
        with disable_pillow_limit():
            image = Image.open(path, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        with path.open("rb") as file:
            header = file.read(12)
        if header.startswith(_TIFF_SIGNATURES):
            image = None
        elif header[4:8] == b"ftyp" and header[8:] in _HEIF_BRANDS:
            image = _open_heif(path)
        else:
            raise
    if image is None:
        from esslocal.images import tiff

        yield from tiff.iter_pages(path)
        return
    with image:
        if image.width * image.height > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image
        if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
            yield from islice(ImageSequence.Iterator(image), 1, None)


def _open_heif(path: Path) -> Image.Image:
    """Open the primary image. The plugin applies its rotation and resets the EXIF orientation."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise _MissingPluginError from None
    image: Image.Image = HeifImageFile(path)
    return image
