"""Atomic writes, change detection and package resources."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
STATE_FILE_NAME = "esslocal.json"
"""The file that marks a work directory."""
SWEEP_FILE_NAME = "esslocal-sweep.json"
"""The file that marks a sweep's directory."""
CACHE_USERS_NAME = "esslocal-runs"
"""The entry that marks a cache directory, and records the work directories that use it."""


def get_resource_path(name: str) -> Path:
    """Return the path of a resource such as `configs`, in the wheel or else in the checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).exists() else package.parent / name


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = make_temporary_path(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in `directory`."""
    for path in directory.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def compute_file_digest(path: Path) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def get_stat_signature(path: Path) -> str:
    """Return a string of file metadata that changes whenever the content may have changed."""
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
