"""CSV files of image-level labels: columns of class names, or one column of flags per class."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from esslocal.formats.annotations.class_descriptions import read_class_descriptions
from esslocal.formats.annotations.class_names import is_background_name
from esslocal.formats.annotations.image_matching import Source, collect_image_names
from esslocal.formats.annotations.listings import ImageRecord, build_source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.split_names import parse_split_name
from esslocal.formats.csv_columns import (
    COLUMN_NAMES_BY_FIELD,
    IMAGE_COLUMN_NAMES,
    choose_image_column,
    list_unused_columns,
    normalize_column_name,
    parse_header,
)
from esslocal.formats.csv_table import CsvTable, read_table
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.paths import IMAGE_SUFFIXES, filter_by_suffix, get_suffix
from esslocal.utils.text_io import make_line_error

_CLASS_COLUMN_NAMES = (
    *("classname", "labelname", "categoryname"),
    *(name for name in COLUMN_NAMES_BY_FIELD["class"].split() if name != "name"),
    *("categories", "tags", "tag", "target", "findinglabels", "name"),
)
"""In order of precedence, as `normalize_column_name` returns them."""
_NUMBERED_CLASS_COLUMN = re.compile(r"(?:label|class|tag|category)\d+")
_PLURAL_COLUMN_NAMES = ("labels", "classes", "categories", "tags")
_COORDINATE_COLUMN = re.compile(r"[xy]m(?:in|ax)|[xy][12]|.*b?box(?:es)?(?:[xywh]|[xy]\d)?")
_FLAG_VALUES = {
    **dict.fromkeys(("1", "1.0", "1,0", "+1", "true", "t", "yes", "y", "x"), 1),
    **dict.fromkeys(("", "0", "0.0", "0,0", "false", "f", "no", "n"), 0),
    **dict.fromkeys(("-1", "-1.0", "-1,0"), -1),
}
_MAX_STRAY_VALUE_COUNT = 2
_MISSING_VALUES = ("", "na", "n/a", "nan", "null", "-")
_PREDICTIONS_REASON = "as predictions (to use them as labels, give the file's path as the dataset)"


class _Columns(NamedTuple):
    """The indices of a table's columns. It has either `names` or `flags`."""

    image: int
    names: list[int]
    """The columns that hold class names."""
    flags: list[int]
    """The columns that are named after a class, and hold 1 where it is present."""
    split: int | None
    score: int | None


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the CSV files among `files` that label their images, if any do."""
    image_names, tables, skipped_files = collect_image_names(files), {}, {}
    for file in filter_by_suffix(files, "csv", "tsv"):
        table = _read_table(root / file)
        if not (table and (columns := _identify_columns(table, image_names))):
            continue
        if _has_predictions(table, columns):
            skipped_files[file] = _PREDICTIONS_REASON
        else:
            tables[file] = table, columns
    source = _read_tables(root, files, tables)
    matched_files = {entry.file for entry in source.entries if entry.image}
    if matched_files.isdisjoint(tables):
        return None
    if not matched_files.issuperset(tables):
        skipped_files |= dict.fromkeys(tables.keys() - matched_files, "as they label no image here")
        matched_tables = {file: tables[file] for file in tables if file in matched_files}
        source = _read_tables(root, files, matched_tables)
    return replace(source, skipped_files=skipped_files)


def from_file(root: Path, files: list[str], file: str) -> Source | None:
    """Read the dataset in `file`, or return None if it is not a table of image-level labels."""
    table = _read_table(root / file)
    if table and (columns := _identify_columns(table, collect_image_names(files))):
        return _read_tables(root, files, {file: (table, columns)})
    return None


def _read_table(path: Path) -> CsvTable | None:
    """Read a table with an image column, or one of two columns whose first has file names."""

    def is_first_row(row: Sequence[str]) -> bool:
        has_image_column = any(normalize_column_name(name) in IMAGE_COLUMN_NAMES for name in row)
        return len(row) > 1 and (has_image_column or is_data_row(row))

    def is_data_row(row: Sequence[str]) -> bool:
        return len(row) == 2 and get_suffix(row[0].strip()) in IMAGE_SUFFIXES

    if (table := read_table(path, is_first_row)) and is_data_row(table.header):
        first_row = {min(table.rows, default=2) - 1: table.header}
        return table._replace(header=["filename", "label"], rows=first_row | table.rows)
    return table


def _identify_columns(table: CsvTable, image_names: Container[str]) -> _Columns | None:
    """Identify the columns of `table`. Return None if it has no labels, or has coordinates."""
    names = [*map(normalize_column_name, table.header)]
    coordinate_count = sum(bool(_COORDINATE_COLUMN.fullmatch(name)) for name in names)
    if not table.rows or coordinate_count > 1 or parse_header(table.header):
        return None
    image_index = choose_image_column(table, image_names).column_index

    def find_column(accepted_names: Sequence[str]) -> int | None:
        indices = (names.index(name) for name in accepted_names if name in names)
        return next((index for index in indices if index != image_index), None)

    split, score = (find_column(COLUMN_NAMES_BY_FIELD[key].split()) for key in ("split", "score"))
    unused = list_unused_columns(table, {image_index, split, score})
    values = {index: Counter(_list_cells(table, index)) for index in unused}
    if any(names[index] in ("bbox", "bboxes", "boxes") for index in unused):
        return None
    flags = [index for index in unused if _is_flag_column(values[index])]
    numbered = [index for index in unused if _NUMBERED_CLASS_COLUMN.fullmatch(names[index])]
    class_index = find_column(_CLASS_COLUMN_NAMES)
    if class_index in flags and len(flags) > 1 and names[class_index] in ("target", "tag"):
        class_index = None  # These are also names of classes.
    name_indices = [index for index in (class_index,) if index is not None]
    name_indices += [index for index in numbered if index not in flags]
    if (
        not (name_indices or flags)
        and len(unused) == 1
        and len(values[unused[0]]) < len(table.rows)
    ):
        name_indices = unused
    if name_indices or flags:
        return _Columns(image_index, name_indices, [] if name_indices else flags, split, score)
    return None


def _list_cells(table: CsvTable, index: int) -> list[str]:
    return [row[index].strip().lower() if index < len(row) else "" for row in table.rows.values()]


def _is_flag_column(value_counts: Counter[str]) -> bool:
    """Return whether the values are flags, but for stray ones, which reading the column reports."""
    other_counts = {
        value: count for value, count in value_counts.items() if value not in _FLAG_VALUES
    }
    if not any(value in _FLAG_VALUES for value in value_counts if value):
        return False
    if len(other_counts) > _MAX_STRAY_VALUE_COUNT:
        return False
    # A value that recurs, or an integer, is more likely a class of a column of names.
    is_class_like = any(count > 1 or value.isdecimal() for value, count in other_counts.items())
    return sum(other_counts.values()) <= (0.1 if is_class_like else 0.4) * value_counts.total()


def _has_predictions(table: CsvTable, columns: _Columns) -> bool:
    """Return whether `table` is a model's output. Open Images has confidences of 0 and 1."""
    scores = [] if columns.score is None else _list_cells(table, columns.score)
    return "submission" in table.path.name.lower() or not _FLAG_VALUES.keys() >= {*scores}


def _read_tables(
    root: Path, files: list[str], tables: Mapping[str, tuple[CsvTable, _Columns]]
) -> Source:
    class_names = read_class_descriptions(root, files) if tables else {}
    records, warnings = {}, list[str]()
    for file, (table, columns) in tables.items():
        if columns.flags:
            labels_by_line = _parse_flags(table, columns.flags)
        else:
            labels_by_line = _parse_names(table, columns.names, class_names, warnings)
        records[file] = _group_rows(table, columns, labels_by_line)
        warnings += _describe_table(table, columns, records[file])
    source = build_source("CSV of image-level labels", root, files, records)
    entries = [entry._replace(image_level=bool(entry.file)) for entry in source.entries]
    return replace(source, entries=entries, warnings=[*source.warnings, *warnings])


def _parse_flags(table: CsvTable, indices: Sequence[int]) -> dict[int, list[str]]:
    """Return the names of the columns among `indices` that hold 1, by line number."""
    labels, labels_by_line = [table.header[index].strip() for index in indices], {}
    line_by_flag: dict[int, int] = {}
    for line_number, cells in table.iter_cells(indices):
        for label, cell in zip(labels, cells, strict=True):
            if (flag := _FLAG_VALUES.get(cell.lower())) is None:
                raise make_line_error(table.path, line_number, cell, f"write {label!r} as 1 or 0")
            if cell:
                line_by_flag.setdefault(flag, line_number)
        flags = [_FLAG_VALUES[cell.lower()] for cell in cells]
        labels_by_line[line_number] = [
            label for label, flag in zip(labels, flags, strict=True) if flag == 1
        ]
    if line_by_flag.keys() >= {0, -1}:
        raise InputError(
            f"{table.path}: line {line_by_flag[0]} has 0 and line {line_by_flag[-1]} has -1, and "
            "either may mean absent or uncertain; write every flag as 1 or 0"
        )
    return labels_by_line


def _parse_names(
    table: CsvTable, indices: Sequence[int], class_names: Mapping[str, str], warnings: list[str]
) -> dict[int, list[str]]:
    """Return the class names in the columns `indices` by line number, and extend `warnings`."""
    cells_by_line = dict(table.iter_cells(indices))
    line_by_cell = {cell: line for line, row in reversed(cells_by_line.items()) for cell in row}
    separators = _choose_separators(table, table.header[indices[0]], line_by_cell)
    if " " in separators:
        warnings.append(
            f"{table.path}: spaces are read as separating labels; if a class name has a space, "
            "separate the labels with semicolons"
        )
    labels_by_cell = {
        cell: [class_names.get(name, name) for name in _split_cell(cell, separators)]
        for cell in line_by_cell
    }
    return {
        line: [label for cell in cells for label in labels_by_cell[cell]]
        for line, cells in cells_by_line.items()
    }


def _split_cell(cell: str, separators: str) -> list[str]:
    """Split a cell at `separators`, or as a Python or JSON list if it is in brackets."""
    if cell.startswith("[") and cell.endswith("]"):
        quoted = ["".join(groups) for groups in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
        parts = quoted or re.split(r"[,;]", cell[1:-1])
    else:
        parts = re.split(f"[{separators}]", cell)
    return [part.strip() for part in parts if part.strip().lower() not in _MISSING_VALUES]


def _choose_separators(table: CsvTable, column_name: str, line_by_cell: Mapping[str, int]) -> str:
    """Return the characters that separate labels. A name may contain a comma or a space."""
    cells = [cell for cell in line_by_cell if not cell.startswith("[")]
    is_plural = normalize_column_name(column_name) in _PLURAL_COLUMN_NAMES
    part_counts = Counter(part for cell in cells for part in {*_split_cell(cell.lower(), ",;|")})
    has_shared_parts = any(
        part_counts[part] > 1
        for cell in cells
        if "," in cell
        for part in _split_cell(cell.lower(), ",")
    )
    separators = ";|\n," if is_plural or has_shared_parts else ";|\n"
    if any(separator in cell for cell in cells for separator in ";|\n,"):
        return separators

    words_by_cell = {cell: cell.lower().split() for cell in cells}
    word_counts = Counter(
        word for words in {*map(frozenset, words_by_cell.values())} for word in words
    )
    single_words = {words[0] for words in words_by_cell.values() if len(words) == 1}
    phrases = {cell: words for cell, words in words_by_cell.items() if len(words) > 1}
    has_lists = any(single_words.issuperset(words) for words in phrases.values())
    shared = [cell for cell, words in phrases.items() if any(word_counts[w] > 1 for w in words)]
    if has_lists and len(shared) == len(phrases):
        return separators + " "
    if has_lists or (is_plural and shared):
        cell = min(phrases.keys() - shared or shared, key=line_by_cell.__getitem__)
        advice = (
            "it may be one class or several; separate the labels of an image with semicolons or, "
            "if each image has one, write spaces in class names as underscores"
        )
        raise make_line_error(table.path, line_by_cell[cell], cell, advice)
    return separators


def _group_rows(
    table: CsvTable, columns: _Columns, labels_by_line: Mapping[int, list[str]]
) -> list[ImageRecord]:
    """Merge the rows of each image and split. A split with no label at all is unlabelled."""
    fields = {"image": columns.image, "split": columns.split, "score": columns.score}
    indices = {field: index for field, index in fields.items() if index is not None}
    labels_by_image = defaultdict[tuple[str, str | None], list[str]](list)
    for line_number, cells in table.iter_cells(indices.values()):
        row = dict(zip(indices, cells, strict=True))
        if not row["image"]:
            line = table.delimiter.join(table.rows[line_number])
            raise make_line_error(table.path, line_number, line, "give it an image")
        is_absent = _FLAG_VALUES.get(row.get("score") or "1", 1) < 1
        key = row["image"], parse_split_name(row.get("split", ""))
        labels_by_image[key] += [] if is_absent else labels_by_line[line_number]
    labelled_splits = {split for (_, split), labels in labels_by_image.items() if labels}
    return [
        ImageRecord(
            name,
            RawAnnotation(image_labels=[label for label in labels if not is_background_name(label)])
            if split in labelled_splits
            else None,
            split=split,
        )
        for (name, split), labels in labels_by_image.items()
    ]


def _describe_table(
    table: CsvTable, columns: _Columns, records: Sequence[ImageRecord]
) -> Iterator[str]:
    """Yield a warning about the unread columns, and one about the images with no label."""
    label_indices = columns.names or columns.flags
    used_indices = {columns.image, columns.split, columns.score, *label_indices}
    if unused_indices := list_unused_columns(table, used_indices):
        unused, used = (
            ", ".join(repr(table.header[index]) for index in indices)
            for indices in (unused_indices, label_indices)
        )
        yield (
            f"{table.path}: columns not read: {unused}. The labels are in {used}; to use another "
            "column, name only that one label"
        )
    names = [name for name, annotation, *_ in records if annotation and not annotation.image_labels]
    if names and columns.names:
        yield (
            f"{table.path}: listed with no label, so treated as containing no class: "
            f"{format_count(len(names), 'image')}, such as {names[0]}"
        )
