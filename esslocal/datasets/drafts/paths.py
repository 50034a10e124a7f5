"""Chooses the file for an image's draft, by where the dataset keeps its other annotations."""

import posixpath
from functools import cache
from pathlib import Path

from esslocal.datasets.discovery import ANNOTATION_FORMATS
from esslocal.datasets.drafts.manifest_matching import is_drafts_file
from esslocal.datasets.root_discovery import get_annotation_scope
from esslocal.formats.annotations import yolo
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.yolo_yaml import get_label_path
from esslocal.formats.results.writer import PER_IMAGE_SUFFIXES
from esslocal.utils.paths import (
    get_basename,
    get_directory,
    get_suffix,
    list_path_suffixes,
    strip_suffix,
)


class DraftPaths:
    """The files for drafts in `format_name`, relative to the root of `source`."""

    def __init__(self, source: Source, format_name: str) -> None:
        self._root, self._format = source.root, format_name
        examples = [
            entry
            for entry in source.entries
            if entry.file
            and entry.image
            and get_suffix(entry.file) in ANNOTATION_FORMATS[format_name][1:]
            and bool(entry.listed_name) == (format_name not in PER_IMAGE_SUFFIXES)
            and (format_name == source.format or not entry.listed_name)
        ]
        examples.sort(
            key=lambda entry: (entry.draft, is_drafts_file(str(entry.file)), entry.path_stem)
        )
        self._example_by_directory = {
            get_directory(entry.path_stem): entry for entry in reversed(examples)
        }
        self._get_example = cache(self._find_example)

    def get_example(self, image: str) -> Entry | None:
        """Return an annotated image of the same directory or else, preferably, a training image.

        A file that lists many images is no example for images outside its own dataset.
        """
        return self._get_example(get_directory(image))

    def _find_example(self, directory: str) -> Entry | None:
        if example := self._example_by_directory.get(directory):
            return example
        examples = (
            entry
            for entry in self._example_by_directory.values()
            if not entry.listed_name or f"{directory}/".startswith(get_annotation_scope(entry))
        )
        return min(examples, key=lambda entry: entry.split != "train", default=None)

    def get_label_file(self, image: str) -> str:
        """Return the file for `image` in a format with one file per image."""
        directory, name = (
            get_directory(image),
            get_basename(strip_suffix(image)) + PER_IMAGE_SUFFIXES[self._format],
        )
        if example := self.get_example(image):
            start, end = get_directory(example.path_stem), get_directory(str(example.file))
            directory = _map_directory(directory, start, end)
        elif self._format == "yolo" and _is_ultralytics(self._root / directory):
            return get_label_path(image)
        elif self._format == "voc":
            directory = _map_directory(directory, "JPEGImages", "Annotations")
        return posixpath.join(directory, name)

    def get_drafts_file(self, image: str, example: Entry | None) -> str:
        """Return `NAME.drafts.SUFFIX` beside the file of `example`, in a format of many images."""
        if example:
            file = str(example.file)
            suffix = "json" if self._format == "label-studio" else get_suffix(file)
            return f"{strip_suffix(file).partition('.drafts')[0]}.drafts.{suffix}"
        directory = get_directory(image) if self._example_by_directory else ""
        return posixpath.join(directory, f"labels.drafts.{ANNOTATION_FORMATS[self._format][1]}")


def get_listed_name(image: str, example: Entry | None) -> str:
    """Return the name of `image` as the file of `example` would give it."""
    if not example:
        return image
    listed_name, path = example.listed_name.replace("\\", "/"), str(example.image)
    common_suffix = next(
        (
            suffix
            for suffix in list_path_suffixes(listed_name)
            if suffix in list_path_suffixes(path)
        ),
        "",
    )
    if not common_suffix or not image.startswith(start := path.removesuffix(common_suffix)):
        return image
    return listed_name.removesuffix(common_suffix) + image.removeprefix(start)


def _is_ultralytics(directory: Path) -> bool:
    return get_suffix(str(yolo.find_class_list(directory))) in ("yaml", "yml")


def _map_directory(directory: str, start: str, end: str) -> str:
    """Change `directory` as `start` is changed into `end`, if it has the part that differs."""
    if directory == start:
        return end
    old, new, parts = ([*filter(None, path.split("/"))] for path in (start, end, directory))
    for side in (-1, 0):
        while old and new and old[side] == new[side]:
            old.pop(side), new.pop(side)
    for index in reversed(range(len(parts) if old else 0)):
        if parts[index : index + len(old)] == old:
            return "/".join([*parts[:index], *new, *parts[index + len(old) :]])
    return directory
