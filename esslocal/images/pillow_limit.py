"""Suspends Pillow's pixel limit, which `limits.MAX_IMAGE_PIXELS` replaces."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

_LOCK = threading.Lock()


@contextmanager
def disable_pillow_limit() -> Iterator[None]:
    """Disable the limit inside the block. It is global, so keep the block brief."""
    with _LOCK:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
