"""Reads the hidden manifests of format 1, until a command that writes drafts migrates them.

Each line is `DIGEST NAME`: the digest of an annotation file's bytes or, in a file that lists many
images, of one image's name and objects.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from esslocal.formats.annotations.image_matching import Entry
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.utils import limits
from esslocal.utils.file_names import escape_file_name
from esslocal.utils.paths import LEGACY_MANIFEST, get_basename, get_directory
from esslocal.utils.text_io import read_bytes


class LegacyManifest:
    """The format 1 manifests among a dataset's `files`."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self._root = root
        self.files = [file for file in files if get_basename(file) == LEGACY_MANIFEST]
        self._lines = {get_directory(file): _read_lines(root / file) for file in self.files}
        self._digests = {digest for lines in self._lines.values() for digest, _ in lines}

    def is_draft(self, entry: Entry, raw: RawAnnotation) -> bool:
        """Return whether the annotation `raw` of `entry` is as a model wrote it."""
        if entry.listed_name:
            boxes = (np.array([[*item.corners] for item in raw.objects], float).round(2)) + 0.0
            labels = [item.label for item in raw.objects]
            key = get_basename(entry.image or entry.path_stem), labels, boxes.tolist()
            return _compute_digest(ascii(key).encode()) in self._digests
        file = str(entry.file)
        content = read_bytes(self._root / file, limits.MAX_JSON_BYTES)
        if content.strip():
            return _compute_digest(content) in self._digests
        # All empty files have one digest, so only the name and the directory identify one.
        line = _compute_digest(content), escape_file_name(get_basename(file))
        return line in self._lines.get(get_directory(file), ())


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(b" ".join(content.split())).hexdigest()[:32]


def _read_lines(path: Path) -> set[tuple[str, str]]:
    """Return each (digest, name), without superseded drafts where the order of lines tells them.

    Lines were appended after a line break, and `--accept` sorted them and removed the first break.
    """
    text = read_bytes(path, limits.MAX_TABLE_BYTES).decode(errors="surrogateescape")
    parts = [line.removesuffix("\r").partition(" ") for line in text.split("\n")]
    lines = [(digest, name) for digest, _, name in parts if digest]
    if not text.startswith(("\n", "\r\n")):
        return set(lines)
    latest = {name: digest for digest, name in lines}
    return {(digest, name) for digest, name in lines if ".drafts" in name or latest[name] == digest}
