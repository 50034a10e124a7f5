"""PASCAL Annotation Version 1.00 text, as in VOC2006, Penn-Fudan and INRIA Person."""

import re
from pathlib import Path

from esslocal.formats.annotations.image_matching import Source, match_annotations_to_images
from esslocal.formats.annotations.records import RawAnnotation, RawObject
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_by_suffix, get_directory
from esslocal.utils.text_io import read_bytes

_POINT_REGEX = r"\(\s*(-?\d+(?:\.\d*)?)\s*,\s*(-?\d+(?:\.\d*)?)\s*\)"
_BOX_PATTERN = re.compile(
    rf"(?im)^Bounding box for object\s+(\d+)[^\n]*?:\s*{_POINT_REGEX}\s*-\s*{_POINT_REGEX}"
)
_LABEL_PATTERN = re.compile(r'(?im)^Original label for object\s+(\d+)\s*"([^"\n]*)"')
_CLASS_PATTERN = re.compile(r"(?:PAS)?(.*?)(?:Frontal|Rear|Left|Right)?(?:Trunc)?(Difficult)?")
_OBJECT_COUNT_PATTERN = re.compile(r"(?i)Objects with ground truth\s*:\s*(\d{1,9})")
_SIZE_PATTERN = re.compile(r"(?i)Image size[^:\n]{0,40}:\s*(\d{1,9})\s*x\s*(\d{1,9})")
_ZERO_ORIGIN_PATTERN = re.compile(r"(?i)Top left pixel co-ordinates\s*:\s*\(0,\s*0\)")
_NULL_LABEL = "null_annotated"


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the PASCAL text files among `files`, or None if there are none."""
    text_files = filter_by_suffix(files, "txt")
    annotation_files = [
        file for file in text_files if "annotation" in get_directory(file).lower()
    ] or text_files
    texts = (_read_text(root / file, limits.MAX_TABLE_BYTES) for file in annotation_files[:3])
    if not any(map(_OBJECT_COUNT_PATTERN.search, texts)):
        return None
    entries = match_annotations_to_images(
        root, annotation_files, files, lambda file: read_pascal(root / file).image_name
    )
    return Source(
        "PASCAL 1.00 text", root, files, entries, lambda entry: read_pascal(root / str(entry.file))
    )


def _read_text(path: Path, max_bytes: int) -> str:
    # Invalid UTF-8 is replaced, because INRIA Person has a Latin-1 letter in its database name.
    lines = read_bytes(path, max_bytes).decode("utf-8-sig", "replace").splitlines()
    return "\n".join(" ".join(line.split()) for line in lines)


def read_pascal(path: Path) -> RawAnnotation:
    """Read one annotation file. View and truncation suffixes are removed from class names."""
    text = _read_text(path, limits.MAX_ANNOTATION_BYTES)
    labels = dict(_LABEL_PATTERN.findall(text))
    boxes = {object_id: corners for object_id, *corners in _BOX_PATTERN.findall(text)}
    count_match = _OBJECT_COUNT_PATTERN.search(text)
    if not count_match or any("\ufffd" in label for label in labels.values()):
        raise InputError(
            f"{path}: not PASCAL 1.00 text in UTF-8 with an 'Objects with ground truth' line; "
            "repair it or move it out of the dataset"
        )
    if labels.keys() != boxes.keys() or len(boxes) < int(count_match[1]):
        raise InputError(
            f"{path}: declares {count_match[1]} objects but has {len(labels)} readable labels and "
            f"{len(boxes)} readable boxes; repair its 'Original label' and 'Bounding box' lines"
        )

    offset = 1 if _ZERO_ORIGIN_PATTERN.search(text) else 0
    objects = [
        RawObject(match[1], [float(value) + offset for value in corners], bool(match[2]))
        for object_id, corners in boxes.items()
        if (match := _CLASS_PATTERN.fullmatch(labels[object_id].strip()))
        and match[1] != _NULL_LABEL
    ]
    size_match = _SIZE_PATTERN.search(text)
    return RawAnnotation(
        objects,
        (int(size_match[1]), int(size_match[2])) if size_match else None,
        one_based=True,
        image_name=_find_quoted_value(text, "Image filename"),
        collection=_find_quoted_value(text, "Database"),
    )


def _find_quoted_value(text: str, key: str) -> str:
    match = re.search(rf'{key}\s*:\s*"([^"\n]*)"', text)
    return match[1] if match else ""
