"""Directory listing, and operations on the listed paths.

Paths here are relative strings with forward slashes, which are cheaper than `Path` objects.
"""

import os
import posixpath
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from esslocal.utils.errors import log
from esslocal.utils.files import CACHE_USERS_NAME, STATE_FILE_NAME, SWEEP_FILE_NAME
from esslocal.utils.relative_paths import make_relative_path

LEGACY_MANIFEST = ".esslocal-drafts"
"""The hidden draft manifest of format 1."""

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "jfif", "png", "tif", "tiff", "webp", "bmp", "ppm", "pgm", "gif"),
    *("avif", "jp2", "mpo", "heic", "heif", "hif", "btf"),
    *("jxl", "dcm"),  # Unsupported, but listed so that they are reported.
)


def list_files(root: Path, depth: int = 32) -> list[str]:
    """Return the sorted files at most `depth` directories below `root`.

    Symbolic links are followed unless they form a cycle. Work directories, caches and hidden files
    other than legacy draft manifests are skipped.
    """

    def walk_directory(directory: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real_path = os.path.realpath(root / directory)
        if real_path in ancestors or len(ancestors) > depth:
            return
        if not os.access(real_path, os.R_OK | os.X_OK):
            log.warning("excluded, with no permission to read it: %s", root / directory)
            return
        entries = list(os.scandir(real_path))
        if directory and any(
            entry.name in (STATE_FILE_NAME, SWEEP_FILE_NAME, CACHE_USERS_NAME) for entry in entries
        ):
            return
        for entry in entries:
            is_hidden = entry.name.startswith(".") and entry.name != LEGACY_MANIFEST
            if is_hidden or entry.name in ("__MACOSX", "lost+found", STATE_FILE_NAME):
                continue
            if entry.is_dir():
                yield from walk_directory(f"{directory}{entry.name}/", (*ancestors, real_path))
            else:
                yield directory + entry.name

    return sorted(walk_directory("", ()))


def normalize_name(name: str) -> str:
    """Return a file name in Unicode NFC, for comparison. macOS may store it in NFD."""
    return unicodedata.normalize("NFC", name)


def list_normal_forms(name: str) -> list[str]:
    """Return `name`, then its Unicode NFC and NFD forms if they differ from it."""
    return [*dict.fromkeys([name, normalize_name(name), unicodedata.normalize("NFD", name)])]


def is_outside_root(file: str) -> bool:
    """Return whether a result of `make_relative_path` is not under its start directory."""
    return file.partition("/")[0] == ".." or PurePath(file).is_absolute()


def get_suffix(file: str) -> str:
    """Return the text after the last dot, in lower case."""
    return file[file.rfind(".") + 1 :].lower() if "." in file else ""


def get_basename(file: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return file.replace("\\", "/").rpartition("/")[2]


def get_directory(file: str) -> str:
    """Return a path without its last component."""
    return file.rpartition("/")[0]


def strip_suffix(file: str) -> str:
    """Return a path without its suffix."""
    return file.rpartition(".")[0]


def filter_by_suffix(files: Iterable[str], *suffixes: str) -> list[str]:
    """Return the files with one of `suffixes`, in any letter case."""
    endings = tuple(f".{suffix}" for suffix in suffixes)
    return [file for file in files if file.lower().endswith(endings)]


def filter_standalone_files(files: list[str], suffix: str) -> list[str]:
    """Return the files with `suffix` whose stem is no image's, and so may annotate many images."""
    stems = {
        get_basename(strip_suffix(image)) for image in filter_by_suffix(files, *IMAGE_SUFFIXES)
    }
    return [
        file
        for file in filter_by_suffix(files, suffix)
        if get_basename(strip_suffix(file)) not in stems
    ]


def resolve_listed_path(root: Path, list_file: str, line: str) -> list[str]:
    """Return the candidate paths, relative to `root`, for a `line` of `list_file`.

    A relative line is resolved against the directory of `list_file`, and then against `root`.
    """
    line = line.replace("\\", "/")
    if PurePath(line).is_absolute():
        return [make_relative_path(line, root)]
    return [
        posixpath.normpath(posixpath.join(start, line)) for start in (get_directory(list_file), "")
    ]


def list_path_suffixes(path: str) -> list[str]:
    """Return the trailing subpaths of a POSIX or Windows path: `a/b/c`, `b/c` and `c`."""
    parts = [part for part in path.replace("\\", "/").split("/") if part] or [""]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def match_image_id(name: str, ids: Container[str]) -> str | None:
    """Return `name` if it is in `ids`, or else the longest id that ends the image path `name`."""
    if name in ids:
        return name
    subpaths = list_path_suffixes(name) if get_suffix(name) in IMAGE_SUFFIXES else []
    names = [name, *(id for subpath in subpaths for id in (subpath, strip_suffix(subpath)))]
    candidates = (form for id in names for form in list_normal_forms(id))
    return next((id for id in candidates if id in ids), None)


def sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most `max_count` evenly spaced items."""
    return items[:: len(items) // max_count + 1]
