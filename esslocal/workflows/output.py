"""The output options of the workflows that write detections."""

from pathlib import Path
from typing import NamedTuple


class OutputOptions(NamedTuple):
    """Where detections are written, and in which format."""

    format_name: str
    path: Path | None = None
    """A file, or a directory for a format with a file per image. None is standard output."""
    force: bool = False
    """Whether to replace a file that esslocal did not write."""
    with_scores: bool = False
    """Whether YOLO lines have the score as a last column."""
