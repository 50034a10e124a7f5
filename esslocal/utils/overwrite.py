"""The check that protects a user's files from every write to a path that the user names.

An output's digest is stored in a hidden file beside it. A later command replaces the output only
while it still has that digest, so that results which a person has corrected are kept.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest


class InputOverwriteError(InputError):
    """An output path names one of the command's inputs."""


def is_unmodified_output(path: Path) -> bool:
    """Return whether `path` has the content that it had at the end of `guard_output`."""
    with suppress(OSError):
        return _get_digest_path(path).read_bytes() == compute_file_digest(path).encode()
    return False


def is_replaceable(path: Path, is_unmodified: Callable[[Path], bool] | None = None) -> bool:
    """Return whether `path` is absent, or is an output according to `is_unmodified`."""
    return not os.path.lexists(path) or (is_unmodified is not None and is_unmodified(path))


def check_output(
    path: Path,
    force: bool = False,
    inputs: Iterable[Path] = (),
    is_unmodified: Callable[[Path], bool] = is_unmodified_output,
) -> None:
    """Raise an `InputError` if writing the file `path` would destroy a user's data.

    Parameters
    ----------
    force
        Whether to allow replacing any file but one of `inputs`.
    inputs
        The files that the command reads.
    is_unmodified
        Returns whether a file is an unmodified output, for a format with an embedded checksum.
    """
    if path.is_dir():
        raise InputError(f"{path}: is a directory, but the output is one file; name a file")
    if not path.is_file():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputOverwriteError(f"{path} would overwrite an input; name another file")
    if not force and path.stat().st_size and not is_replaceable(path, is_unmodified):
        raise InputError(
            f"{path}: exists, and is not an unmodified output of esslocal; name another file, or "
            "pass --force to replace it"
        )


@contextmanager
def guard_output(path: Path, force: bool = False) -> Iterator[None]:
    """Call `check_output`, run the block that writes `path`, and store the file's new digest."""
    check_output(path, force)
    path.parent.mkdir(parents=True, exist_ok=True)
    previous_time = _get_modification_time(path)
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        # A block that failed before writing must not mark the user's file as an output.
        if path.is_file() and (succeeded or _get_modification_time(path) != previous_time):
            with suppress(OSError):  # Without a digest, the next write needs `force`.
                _get_digest_path(path).write_text(compute_file_digest(path), "ascii")


def _get_modification_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _get_digest_path(path: Path) -> Path:
    directory, name = os.path.split(os.path.realpath(path))
    return Path(directory, f".{name}.esslocal")
