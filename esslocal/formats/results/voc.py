"""VOC results files: one per class, with one line per detection."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from esslocal.boxes import Detections
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import escape_file_name
from esslocal.utils.text_io import parse_numbers, read_lines
from esslocal.utils.types import Array

_ONE_BASED_OFFSET = np.array([1, 1, 0, 0])


def get_detection_file_name(split: str, label: str) -> str:
    """Return the name of one class's results file for the detection task."""
    return f"comp3_det_{escape_file_name(split)}_{escape_file_name(label)}.txt"


def get_classification_file_name(split: str, label: str) -> str:
    """Return the name of one class's results file for the classification task."""
    return f"comp1_cls_{escape_file_name(split)}_{escape_file_name(label)}.txt"


def format_results(detections: Detections) -> str:
    """Format one class's lines `ID CONFIDENCE LEFT TOP RIGHT BOTTOM`, 1-based and inclusive."""
    rows = np.column_stack([detections.scores, detections.boxes + _ONE_BASED_OFFSET]).tolist()
    format_line = "{} {:.10g} {:.10g} {:.10g} {:.10g} {:.10g}\n".format
    return "".join(
        format_line(image_id, *row) for image_id, row in zip(detections.images, rows, strict=True)
    )


def format_classification_results(image_ids: Sequence[str], scores: Array) -> str:
    """Format a line `ID CONFIDENCE` per image. A score of `-inf` is written below all others."""
    min_score = scores[np.isfinite(scores)].min(initial=0)
    confidences = np.maximum(scores, 2 * min_score - 1).tolist()
    rows = zip(image_ids, confidences, strict=True)
    return "".join(f"{image_id} {confidence:.10g}\n" for image_id, confidence in rows)


def has_class_files(directory: Path) -> bool:
    """Return whether `directory` has a results file for any split, class and task."""
    return any(re.match(r"(?i)comp\d.*_(det|cls)_", file.name) for file in directory.iterdir())


def list_result_splits(path: Path) -> list[str]:
    """List the splits in the names of the detection files at `path`, up to the first underscore."""
    files = path.iterdir() if path.is_dir() else [path]
    matches = (re.fullmatch(r"(?i)comp\d.*?_det_([^_]+)_.+\.txt", file.name) for file in files)
    return sorted({unquote(match[1]) for match in matches if match})


def find_class_files(
    path: Path, splits: Collection[str], task: str = "detection"
) -> dict[str, Path]:
    """Map each class to its results file for any of `splits`. `path` is a directory or one file.

    If `task` is `classification`, a `_cls_` file takes precedence over a `_det_` file.
    """
    files = _find_task_files(path, splits, "det")
    if task == "classification":
        files |= _find_task_files(path, splits, "cls")
    if not files:
        raise InputError(
            f"{path}: found no file named {get_detection_file_name(min(splits), 'CLASS')}; "
            "check --split, or give a .json or .csv file, or a directory with a file per image"
        )
    return dict(files.values())


def _find_task_files(path: Path, splits: Collection[str], tag: str) -> dict[str, tuple[str, Path]]:
    """Map each case-folded class to its spelling and its file. `tag` is `det` or `cls`."""
    split_regex = "|".join(re.escape(escape_file_name(split)) for split in splits)
    pattern = re.compile(rf"(?i)comp\d.*?_{tag}_(?:{split_regex})_(.+)\.txt")
    files: dict[str, tuple[str, Path]] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if match := pattern.fullmatch(file.name):
            label = unquote(match[1])
            if (first := files.setdefault(casefold_label(label), (label, file))[1]) != file:
                raise InputError(f"{first} and {file.name} are for the same class; remove one")
    return files


def read_class_file(path: Path, label: str) -> Detections:
    """Read the results of class `label`. Those in a classification file get empty boxes."""
    has_boxes = not re.match(r"(?i)comp\d(?:(?!_det_).)*_cls_", path.name)
    fields = "CONFIDENCE LEFT TOP RIGHT BOTTOM" if has_boxes else "CONFIDENCE"
    lines, field_count = read_lines(path), len(fields.split())
    image_ids = [line.rsplit(None, field_count)[0] for line in lines.values()]
    rows = [
        line[len(image_id) :] or line
        for line, image_id in zip(lines.values(), image_ids, strict=True)
    ]
    expected = f"{fields} after the id, as finite numbers with decimal points"
    values = parse_numbers(path, rows, [*lines], field_count, expected)
    boxes = values[:, 1:] - _ONE_BASED_OFFSET if has_boxes else np.zeros((len(values), 4))
    return Detections.of(label, values[:, 0], boxes, image_ids)
