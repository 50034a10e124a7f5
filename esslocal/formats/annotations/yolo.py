"""YOLO text: one file per image, with a normalized line `CLASS X Y WIDTH HEIGHT` per object."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from esslocal.boxes import Detections
from esslocal.formats.annotations.class_names import casefold_label, normalize_label
from esslocal.formats.annotations.image_matching import Entry, Source, match_annotations_to_images
from esslocal.formats.annotations.records import (
    Corners,
    RawAnnotation,
    RawObject,
    get_bounding_box,
)
from esslocal.formats.annotations.split_names import parse_split_name
from esslocal.formats.annotations.yolo_keypoints import has_visibility_flags, infer_keypoints
from esslocal.formats.annotations.yolo_yaml import (
    ClassNames,
    is_data_yaml,
    load_yaml,
    parse_class_names,
    read_data_yaml,
)
from esslocal.utils import limits
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import write_bytes
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    get_basename,
    get_directory,
    strip_suffix,
)
from esslocal.utils.text_io import make_line_error, read_lines
from esslocal.utils.types import Size

CLASS_LIST_NAME = "classes.txt"


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the YOLO dataset in `files`, or None if they have no `data.yaml` or class list."""
    yaml_files = [
        file
        for file in filter_by_suffix(files, "yaml", "yml")
        if "/" not in file and is_data_yaml(root / file)
    ]
    if "data.yaml" in yaml_files:
        return from_yaml(root / "data.yaml", files)
    if len(yaml_files) > 1:
        raise InputError(
            f"{root}: has several dataset YAML files ({', '.join(yaml_files)}); "
            "give the path of one"
        )
    if yaml_files:
        return from_yaml(root / yaml_files[0], files)
    if not any(map(_is_class_list, files)):
        return None
    # test.txt is not a split list if it labels test.jpg.
    image_stems = set(map(strip_suffix, filter_by_suffix(files, *IMAGE_SUFFIXES)))
    split_lists = {
        split: [file]
        for file in filter_by_suffix(files, "txt")
        if (stem := strip_suffix(file)).isalpha()
        and stem not in image_stems
        and (split := parse_split_name(file))
    }
    return _build_source(root, files, None, split_lists, [])


def from_yaml(path: Path, directory_files: list[str] | None = None) -> Source:
    """Read the dataset that an Ultralytics `data.yaml` describes.

    `directory_files` are the files under its directory, if they have already been listed.
    """
    config = read_data_yaml(path, directory_files)
    source = _build_source(
        config.root,
        config.files,
        config.class_names,
        config.split_lists,
        config.warnings,
        config.has_keypoints,
    )
    if config.missing_val_path:
        # Labels outside every split suggest that `val` is misspelled, not that it is absent.
        prefixes = tuple(f"{listed}/" for paths in config.split_lists.values() for listed in paths)
        if all((config.root / prefix).is_dir() for prefix in prefixes) and any(
            entry.file and not entry.path_stem.startswith(prefixes) for entry in source.entries
        ):
            raise InputError(
                f"{path}: val is {config.missing_val_path!r}, not found in {config.root}; "
                "correct it"
            )
    return source


def _is_class_list(file: str) -> bool:
    name = get_basename(file).lower()
    return name in (CLASS_LIST_NAME, "_darknet.labels") or file.endswith(".names")


def read_class_list(path: Path) -> ClassNames:
    """Read the class names from a `data.yaml`, or from a file with one name per line."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return parse_class_names(path, load_yaml(path))
    lines = read_lines(path, limits.MAX_ANNOTATION_BYTES)
    for line_number in range(1, len(lines) + 1):
        if line_number not in lines:
            raise InputError(
                f"{path}, line {line_number}: a blank line makes the ids of later classes "
                "ambiguous; remove it, or put a name on it"
            )
    return dict(enumerate(lines.values()))


class _ClassLists:
    """The class lists among a dataset's `files`. `yaml_names` are those of its `data.yaml`."""

    def __init__(self, root: Path, files: list[str], yaml_names: ClassNames | None) -> None:
        list_files = [
            file for file in files if _is_class_list(file) or get_basename(file) == "data.yaml"
        ]
        # The last in each directory takes precedence.
        list_files.sort(
            key=lambda file: (
                get_basename(file) == "data.yaml",
                get_basename(file).lower() == CLASS_LIST_NAME,
            )
        )
        self._paths = {
            get_directory(file): root / file
            for file in list_files
            if "/" in file or yaml_names is None
        }
        self._root, self._yaml_names, self._read = root, yaml_names, cache(read_class_list)

    def get_class_names(self, *directories: str) -> ClassNames:
        """Return the nearest class list in or above `directories`, those of labels and images."""
        while any(directories):
            for directory in directories:
                if directory and directory in self._paths:
                    return self._read(self._paths[directory])
            directories = tuple(map(get_directory, directories))
        if self._yaml_names is not None:
            return self._yaml_names
        first, *others = [self._paths[""]] if "" in self._paths else sorted(self._paths.values())
        for other in others:
            if self._read(other) != self._read(first):
                raise InputError(
                    f"{self._root}: some labels have no class list of their own, and {first} "
                    f"differs from {other}; copy the right one into their directory"
                )
        return self._read(first)


def _build_source(
    root: Path,
    files: list[str],
    yaml_names: ClassNames | None,
    split_lists: dict[str, list[str]],
    warnings: list[str],
    declares_keypoints: bool = False,
) -> Source:
    list_files = {file for paths in split_lists.values() for file in paths}
    label_files = [
        file
        for file in filter_by_suffix(files, "txt")
        if file not in list_files and not _is_class_list(file)
    ]
    all_entries = match_annotations_to_images(root, label_files, files)
    # Ultralytics reads only labels/, even if another label file is next to the image.
    ultralytics_images = {
        entry.image for entry in all_entries if yaml_names and _is_in_labels(entry.file or "")
    }
    entries = [
        entry
        for entry in all_entries
        if entry.image  # Normalized coordinates are meaningless without the image's size.
        and not (
            entry.image in ultralytics_images and strip_suffix(entry.file or "") == entry.path_stem
        )
    ]
    class_lists = _ClassLists(root, files, yaml_names)
    names_by_directories = {
        directories: class_lists.get_class_names(*directories)
        for directories in sorted({_get_directories(entry) for entry in entries if entry.file})
    }

    @cache
    def has_keypoints() -> bool | None:
        paths = (root / entry.file for entry in entries if entry.file)
        return declares_keypoints or infer_keypoints(paths, yaml_names is not None)

    def read_entry(entry: Entry) -> RawAnnotation:
        names = names_by_directories[_get_directories(entry)]
        objects = read_labels(root / str(entry.file), names, has_keypoints)
        return RawAnnotation(objects, normalized=True)

    label_directories = {directory for directory, _ in names_by_directories}
    skipped_files = {
        file: "as label files whose image is missing"
        for _, image, file, *_ in all_entries
        if file and not image and (get_directory(file) in label_directories or _is_in_labels(file))
    }
    overridden = {
        directory for (directory, _), names in names_by_directories.items() if names != yaml_names
    }
    if yaml_names and overridden:
        listing = ", ".join(sorted(overridden))
        warnings = [*warnings, f"read by their own class list, which is not data.yaml's: {listing}"]
    names_by_split: dict[str | None, ClassNames] = {
        None: yaml_names or next(iter(names_by_directories.values()), {})
    }
    for entry in entries if not yaml_names else ():
        if entry.file:
            names_by_split.setdefault(entry.split, names_by_directories[_get_directories(entry)])
    category_ids = {
        split: {normalize_label(name): class_id for class_id, name in names.items()}
        for split, names in names_by_split.items()
    }
    return Source(
        "YOLO text",
        root,
        files,
        entries,
        read_entry,
        split_lists,
        category_ids,
        skipped_files,
        warnings,
        implicit_backgrounds=bool(split_lists),
    )


def _is_in_labels(file: str) -> bool:
    return "labels" in file.split("/")


def _get_directories(entry: Entry) -> tuple[str, str]:
    """Return the directories of an entry's label file and of its image."""
    return get_directory(str(entry.file)), get_directory(entry.path_stem)


def read_labels(
    path: Path,
    class_names: Mapping[int, str],
    has_keypoints: Callable[[], bool | None] = lambda: False,
) -> list[RawObject]:
    """Read the objects in one label file, normalized. A polygon gives its bounding box.

    `has_keypoints` is called only for a row that may be either a polygon or a box with keypoints.
    It returns None if that cannot be decided, which is an error.
    """
    objects = []
    for line_number, line in read_lines(path, limits.MAX_ANNOTATION_BYTES).items():
        try:
            class_id, *values = map(float, line.split())
            is_pose = len(values) > 5 and (has_visibility_flags(values) or has_keypoints())
            corners = _parse_corners(values[:4] if is_pose else values)
        except ValueError:
            advice = "write CLASS X Y WIDTH HEIGHT as numbers, the last four from 0 to 1"
            if len(line.split()) > 6:
                advice += ", and declare any keypoints after them as kpt_shape in a data.yaml"
            raise make_line_error(path, line_number, line, advice) from None
        if is_pose is None:
            advice = (
                "it may be a polygon or a box with keypoints; add a data.yaml with the class names "
                "and, only for keypoints, kpt_shape: [COUNT, 2]"
            )
            raise make_line_error(path, line_number, line, advice)
        if class_id not in class_names:
            advice = f"its class id is not among the class list's {len(class_names)}, from 0"
            raise make_line_error(path, line_number, line, advice)
        objects.append(RawObject(class_names[int(class_id)], corners))
    return objects


def _parse_corners(values: list[float]) -> Corners:
    is_box = len(values) in (4, 5)  # A fifth value is a confidence.
    if not all(abs(value) < 2 for value in (values[:4] if is_box else values)):
        raise ValueError("not normalized coordinates")
    if is_box:
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if len(values) < 6 or len(values) % 2:
        raise ValueError("not a polygon")
    return get_bounding_box(values[::2], values[1::2])


def resolve_class_ids(
    directory: Path, classes: Sequence[str], default_ids: Mapping[str, int]
) -> dict[str, int]:
    """Return the ids of `classes` in the class list for `directory`.

    If there is no such list, write `default_ids` as one and return them.
    """
    if not (path := find_class_list(directory)):
        write_bytes(directory / CLASS_LIST_NAME, format_class_list(default_ids).encode())
        return dict(default_ids)
    # labelImg looks for the class list only in the label directory.
    if path.name == CLASS_LIST_NAME and not any(directory.glob("*.txt")):
        write_bytes(directory / CLASS_LIST_NAME, path.read_bytes())
    class_ids = {
        casefold_label(name): class_id for class_id, name in reversed(read_class_list(path).items())
    }
    if missing := [label for label in classes if casefold_label(label) not in class_ids]:
        raise InputError(
            f"{path}: defines the class ids for {directory}, but lacks {', '.join(missing)}; "
            "append them to it, or write to another directory"
        )
    return {label: class_ids[casefold_label(label)] for label in classes}


def extend_class_list(directory: Path, classes: Sequence[str]) -> None:
    """Append any missing `classes` to the plain text class list for `directory`."""
    if (path := find_class_list(directory)) and _is_class_list(path.name):
        existing = {casefold_label(name) for name in read_class_list(path).values()}
        if missing := [label for label in classes if casefold_label(label) not in existing]:
            content = path.read_bytes()
            newline = b"\r\n" if b"\r\n" in content else b"\n"
            lines = [*filter(None, [content.rstrip()]), *(label.encode() for label in missing)]
            write_bytes(path, newline.join(lines) + newline)
            log.info("added %s to %s", ", ".join(missing), path)


def find_class_list(directory: Path) -> Path | None:
    """Return the class list in `directory` or, if that is part of a dataset, the dataset's."""
    directory = directory.resolve()
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    in_dataset = filter_by_suffix(names, "txt", *IMAGE_SUFFIXES) or "labels" in directory.parts[-2:]
    for parent in (directory, *directory.parents[:3]) if in_dataset else (directory,):
        names = sorted(path.name for path in parent.iterdir()) if os.access(parent, os.R_OK) else []
        yaml_files = [
            name for name in filter_by_suffix(names, "yaml", "yml") if is_data_yaml(parent / name)
        ]
        yaml_files.sort(key=lambda name: name != "data.yaml")
        if candidates := [*yaml_files, *filter(_is_class_list, names)]:
            return parent / candidates[0]
    return None


def format_labels(
    size: Size, detections: Detections, class_ids: Mapping[str, int], with_scores: bool = False
) -> str:
    """Return one image's label file. `with_scores` adds a last column, which most tools reject.

    A shape is written as the vertices of its outline, which for a rotated box is the OBB format.
    """
    lines = []
    for (label, score, box, _), shape in zip(detections, detections.shapes, strict=True):
        top_left, bottom_right = np.reshape(box, (2, 2))
        centre_and_size = [(top_left + bottom_right) / 2, bottom_right - top_left]
        points = shape.outline().clip(0, size) if shape else centre_and_size
        cells = [f"{fraction:.8f}" for fraction in np.divide(points, size).ravel()]
        if with_scores:
            cells.append(f"{score:.10g}")
        lines.append(f"{class_ids[label]} {' '.join(cells)}\n")
    return "".join(lines)


def format_class_list(class_ids: Mapping[str, int]) -> str:
    """Return a class list, whose 0-based line n names class n. Unused ids get a placeholder."""
    names = {class_id: name for name, class_id in class_ids.items()}
    if invalid := [class_id for class_id in names if not 0 <= class_id < limits.MAX_YOLO_CLASSES]:
        raise InputError(
            f"YOLO output needs category ids from 0 to {limits.MAX_YOLO_CLASSES - 1:,}; "
            f"got {invalid[0]}, so choose another format"
        )
    all_ids = range(max(names, default=-1) + 1)
    return "".join(f"{names.get(class_id, f'unused-{class_id}')}\n" for class_id in all_ids)
