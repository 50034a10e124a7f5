"""Reads the pages of a TIFF stack, or the frames of an animation, as video frames."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from PIL import Image

from esslocal.images.decoding import decode_page
from esslocal.images.files import open_pages
from esslocal.images.value_range import Decoding
from esslocal.images.video import Frame
from esslocal.utils.errors import InputError

_DEFAULT_PAGE_SECONDS = 1.0
"""The duration of a page that states none, as in a TIFF."""


def is_stack(path: Path) -> bool:
    """Return whether an image file has more than one page. An unreadable file has not."""
    with suppress(InputError), open_pages(path) as pages:
        return next(islice(pages, 1, None), None) is not None
    return False


def read_stack_frames(path: Path, stride: int, decoding: Decoding) -> Iterator[Frame]:
    """Yield the pages whose index is a multiple of `stride`, decoding one at a time."""
    time = 0.0
    with open_pages(path) as pages:
        for index, page in enumerate(pages):
            duration = _DEFAULT_PAGE_SECONDS
            if index % stride == 0:
                yield Frame(index, round(time, 6), decode_page(page, None, None, decoding)[0])
            if isinstance(page, Image.Image):
                page.load()  # WebP and AVIF set the duration only on decoding.
                duration = page.info.get("duration", 0) / 1000 or duration
            time += duration
