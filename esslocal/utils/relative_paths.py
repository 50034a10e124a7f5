"""Relative paths that also work across Windows drives."""

import os
from pathlib import PurePath


def make_relative_path(path: PurePath | str, start: PurePath | str) -> str:
    """Return `path` relative to `start` with forward slashes, or whole if on another drive."""
    try:
        return os.path.relpath(path, start).replace(os.path.sep, "/")
    except ValueError:
        return os.path.normpath(path).replace(os.path.sep, "/")
