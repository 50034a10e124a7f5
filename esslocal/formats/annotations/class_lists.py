"""VOC's per-class lists: `CLASS_SPLIT.txt`, with lines `ID 1`, `ID -1` or `ID 0` (difficult)."""

import re
from collections import defaultdict
from pathlib import Path

from esslocal.formats.annotations.class_names import is_background_name
from esslocal.formats.annotations.image_matching import Entry, Source, filter_images
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.split_names import (
    find_voc_split_lists,
    get_image_group,
    parse_split_name,
)
from esslocal.utils.paths import get_basename, match_image_id, strip_suffix
from esslocal.utils.text_io import make_line_error, read_lines

_LINE_PATTERN = re.compile(r"(.*?\S)[\s,;]+([+-]?[01])")
_PRESENT = 1
_DIFFICULT = 0
_ABSENT = -1


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the per-class lists among `files`, or None if there are none."""
    split_lists = find_voc_split_lists(files)
    rows_by_file, files_by_split = {}, defaultdict(list)
    for name, (file,) in split_lists.items():
        prefix, _, split = name.rpartition("_")
        is_class_list = prefix and (split in split_lists or parse_split_name(split))
        if is_class_list and (rows := _read_list(root / file)):
            files_by_split[split].append(file)
            if any(flag for _, _, flag in rows):  # The challenge's test lists have only zeros.
                rows_by_file[file] = rows
    if not rows_by_file:
        return None

    images = filter_images(files)
    image_by_alias = {
        alias: image
        for get_alias in (get_basename, get_image_group, str)
        for image in reversed(images)
        for alias in (get_alias(strip_suffix(image)), get_alias(image))
    }
    has_negatives = any(flag == _ABSENT for rows in rows_by_file.values() for _, _, flag in rows)
    flags_by_image = defaultdict[str, dict[str, int]](dict)
    classes = set()
    for file, rows in rows_by_file.items():
        classes.add(label := get_basename(file).rpartition("_")[0])
        for line_number, id, flag in rows:
            image = image_by_alias.get(match_image_id(id, image_by_alias) or "", id)
            value = flag if has_negatives else flag or _ABSENT
            if flags_by_image[image].setdefault(label, value) != value:
                advice = f"another line gives this image another flag for {label!r}; correct one"
                raise make_line_error(root / file, line_number, f"{id} {flag}", advice)
    default_flag = _DIFFICULT if has_negatives else _ABSENT
    labels = sorted(label for label in classes if not is_background_name(label))

    def read_labels(entry: Entry) -> RawAnnotation:
        flags = flags_by_image[entry.image or entry.path_stem]
        present, difficult = (
            [label for label in labels if flags.get(label, default_flag) == flag]
            for flag in (_PRESENT, _DIFFICULT)
        )
        return RawAnnotation(image_labels=present, difficult_image_labels=difficult)

    entries = [
        Entry(strip_suffix(image), image, None, image_level=image in flags_by_image)
        for image in images
    ] + [
        Entry(id, None, None, image_level=True) for id in sorted(flags_by_image.keys() - {*images})
    ]
    split_lists = files_by_split | split_lists
    return Source("VOC class lists", root, files, entries, read_labels, dict(split_lists))


def _read_list(path: Path) -> list[tuple[int, str, int]]:
    """Return each line's number, id and flag; or nothing, if `path` is a plain list of ids."""
    lines = {number: line for number, line in read_lines(path).items() if line[0] != "#"}
    matches = {number: _LINE_PATTERN.fullmatch(line) for number, line in lines.items()}
    rows = [(number, match[1], int(match[2])) for number, match in matches.items() if match]
    if 2 * len(rows) <= len(lines):
        return []
    for number in (number for number, match in matches.items() if not match):
        advice = "write an id, then 1 (present), -1 (absent) or 0 (difficult)"
        raise make_line_error(path, number, lines[number], advice)
    return rows
