"""Finding the original image for a name that Label Studio has rewritten.

An upload gets the prefix `HASH-`, and Django's storage sanitizes and truncates its name. An export
adds the prefix `HASH__` to the files that it copies, and may leave a URL's percent-encoding.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import unquote

from esslocal.utils.paths import get_basename, get_directory, normalize_name, strip_suffix

_EXPORT_PREFIX = re.compile(r"^[0-9a-f]{8}__")
_UPLOAD_PREFIX = re.compile(r"(?!(?:19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}-")
"""It excludes a date such as 20240131, which is part of the original name."""
_REMOVED_CHARACTER = re.compile(r"[^-\w.]")
_RANDOM_SUFFIX = re.compile(r"_[A-Za-z0-9]{7}$")
_TRUNCATED_LENGTHS = range(62, 71)
"""What remains of a long stem in a path of 100 characters, depending on the project id."""


class RenamedImages:
    """An index of `images` by the stems that Label Studio may give them, built on first use."""

    def __init__(self, images: Iterable[str]) -> None:
        self._images = images

    def find_originals(self, stem: str) -> tuple[str, list[str]]:
        """Return the directory encoded in `stem`, if any, and the images that it may denote."""
        path = unquote(_EXPORT_PREFIX.sub("", stem)).rpartition("?d=")[2].replace("\\", "/")
        name = normalize_name(get_basename(path))
        keys = [name]
        if match := _UPLOAD_PREFIX.match(name):
            name = name[match.end() :]
            keys += [f"upload/{name}", f"truncated/{_RANDOM_SUFFIX.sub('', name)}"]
        return get_directory(path), next(filter(None, map(self._images_by_key.get, keys)), [])

    @cached_property
    def _images_by_key(self) -> dict[str, list[str]]:
        images_by_key = defaultdict(list)
        for image in self._images:
            for key in set(_iter_keys(normalize_name(strip_suffix(get_basename(image))))):
                images_by_key[key].append(image)
        return images_by_key


def has_hash_prefix(name: str) -> bool:
    """Return whether a file `name` has the prefix of an upload or of an exported copy."""
    return bool(_EXPORT_PREFIX.match(name) or _UPLOAD_PREFIX.match(name))


def _iter_keys(stem: str) -> Iterator[str]:
    yield normalize_name(unquote(_EXPORT_PREFIX.sub("", stem)))
    yield f"upload/{stem}"
    for form in (stem, unicodedata.normalize("NFD", stem)):  # NFD loses its combining accents.
        sanitized = normalize_name(_REMOVED_CHARACTER.sub("", form.replace(" ", "_")))
        yield f"upload/{sanitized}"
        for length in _TRUNCATED_LENGTHS:
            if length < len(sanitized):
                yield f"truncated/{sanitized[:length]}"
