"""Safe and unique file names from arbitrary text."""

import re
from itertools import count
from pathlib import Path

from esslocal.utils.overwrite import is_replaceable

_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.')
_MAX_STEM_BYTES = 230


def escape_file_name(text: str) -> str:
    """Percent-encode `text` for a file name on any system. `urllib.parse.unquote` decodes it."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", text)


class UniquePathAllocator:
    """Allocates paths in a directory that neither exist nor were allocated before."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._used_names = {path.name.casefold() for path in directory.iterdir()}
        self._counters: dict[str, count[int]] = {}

    def allocate_path(self, stem: str, suffix: str) -> Path:
        """Return `STEM.SUFFIX` if it is unused in any letter case, else `STEM-2.SUFFIX`, etc."""
        stem = (
            escape_file_name(stem)
            .encode(errors="replace")[:_MAX_STEM_BYTES]
            .decode(errors="ignore")
        )
        name = stem + suffix
        while name.casefold() in self._used_names or not is_replaceable(self._directory / name):
            name = f"{stem}-{next(self._counters.setdefault(stem, count(2)))}{suffix}"
        self._used_names.add(name.casefold())
        return self._directory / name
