"""Finds the dataset that encloses a directory of images, such as `pets/` for `pets/images/`."""

import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path

from esslocal.datasets.discovery import NoAnnotationsError, find_source
from esslocal.formats.annotations import yolo
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.split_names import get_image_group, parse_split_name
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    get_directory,
    is_outside_root,
    list_files,
    strip_suffix,
)
from esslocal.utils.relative_paths import make_relative_path
from esslocal.utils.text_io import read_file_head

_ROOT_MARKERS = {
    *("annotations", "labels", "imagesets", "train"),
    *("data.yaml", "classes.txt", "obj.names"),
}
"""The directory and file names that identify a dataset's root."""
_ANNOTATION_KEYWORD = re.compile(
    rb'annotations|"images"|"categories"|x_?min|rectanglelabels|"shapes"'
)
_MAX_PARENT_LEVELS = 3
"""More levels find more deeply nested layouts, but also unrelated datasets."""


def find_enclosing_dataset(directory: Path, empty_images: EmptyImages = "auto") -> Source:
    """Return the nearest dataset that labels the most images of `directory`, or an empty one.

    `empty_images` is the setting `data.empty_images`.
    """
    if not directory.is_dir():
        return find_source(directory, empty_images)
    directory = Path(os.path.normpath(directory.absolute()))
    parents = directory.parents[:_MAX_PARENT_LEVELS]
    sources = []
    for root in (directory, *(parent for parent in parents if _is_likely_root(parent, directory))):
        with suppress(NoAnnotationsError if root == directory else InputError):
            source = find_source(root, empty_images)
            if _contains_directory(source, directory):
                sources.append(source)

    def get_priority(source: Source) -> tuple[int, bool]:
        prefix = _get_prefix(source, directory)
        stems = [entry.path_stem for entry in source.entries if entry.labelled and entry.image]
        return sum(stem.startswith(prefix) for stem in stems), bool(stems)

    if sources:
        return max(sources, key=get_priority)
    format_name = "yolo" if yolo.find_class_list(directory) else "voc"
    files = list_files(directory)
    return Source("", directory.resolve(), files, [], lambda _: RawAnnotation(), format=format_name)


def get_annotation_scope(entry: Entry) -> str:
    """Return the path prefix of the deepest directory that holds an image and its annotation."""
    directories = [f"/{get_directory(str(path))}" for path in (entry.image, entry.file)]
    return f"{posixpath.commonpath(directories)}/".lstrip("/")


def _get_prefix(source: Source, directory: Path) -> str:
    path = make_relative_path(directory.resolve(), source.root)
    return "" if path == "." or is_outside_root(path) else f"{path}/"


def _contains_directory(source: Source, directory: Path) -> bool:
    """Return whether `directory` is part of `source`, rather than beside a whole dataset."""
    entries = [entry for entry in source.entries if entry.file and entry.image]
    prefix = _get_prefix(source, directory)
    if source.split_lists or (parse_split_name(prefix) and any(entry.split for entry in entries)):
        return bool(entries)
    return any(
        entry.path_stem.startswith(prefix) or prefix.startswith(get_annotation_scope(entry))
        for entry in entries
    )


def _is_likely_root(parent: Path, directory: Path) -> bool:
    """Return whether a `parent` of `directory` may be a dataset, without listing it recursively."""
    names = [path.name for path in parent.iterdir()] if os.access(parent, os.R_OK) else []
    child_name = directory.relative_to(parent).parts[0]
    if _ROOT_MARKERS.intersection(map(str.lower, names)) or not get_image_group(child_name):
        return True
    files = filter_by_suffix(names, "xml", "json", "csv") if parent == directory.parent else []
    image_stems = set(map(strip_suffix, filter_by_suffix(names, *IMAGE_SUFFIXES)))
    return any(
        strip_suffix(file) in image_stems
        or _ANNOTATION_KEYWORD.search(read_file_head(parent / file))
        for file in files
    )
