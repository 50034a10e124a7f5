"""Shared code for multi-image annotation files: locating the images that they list."""

import filecmp
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from esslocal.boxes import Detections
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.renamed_images import RenamedImages, has_hash_prefix
from esslocal.formats.annotations.sibling_directories import SiblingDirectories
from esslocal.formats.annotations.split_names import (
    get_image_group,
    infer_directory_splits,
    parse_split_name,
)
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    get_basename,
    get_directory,
    get_suffix,
    list_path_suffixes,
    normalize_name,
    strip_suffix,
)
from esslocal.utils.types import Size


class ImageRecord(NamedTuple):
    """One image read from a multi-image annotation file."""

    name: str
    """Its path, which may come from another machine or lack a suffix."""
    annotation: RawAnnotation | None
    """None if it is listed but not labelled."""
    coco_id: int | str | None = None
    split: str | None = None
    """Its split, if the file declares one."""
    draft: bool = False
    """Whether the file marks the labels as a model's predictions."""


class ImageDetections(NamedTuple):
    """One image's detections, to be written to a multi-image annotation file under `name`."""

    name: str
    size: Size
    detections: Detections
    split: str | None = None
    """Its split, for a format that stores one."""
    difficult: Sequence[bool] = ()
    """The flags of the first `len(difficult)` detections, for a format that stores them."""


CopiedImages = Mapping[Path, Mapping[str, frozenset[str]]]
"""For each file, the listed names of the images to copy, with the case-folded classes to omit."""


def infer_file_splits(files: Sequence[str]) -> dict[str, str | None]:
    """Map each annotation file to the split that its name, or else its directory, denotes."""
    directory_splits = infer_directory_splits(set(map(get_directory, files)))
    return {
        file: parse_split_name(get_basename(file)) or directory_splits[get_directory(file)]
        for file in files
    }


def build_source(
    format_description: str,
    root: Path,
    files: list[str],
    records_by_file: Mapping[str, Sequence[ImageRecord]],
) -> Source:
    """Build a dataset from each annotation file's records, locating their images in `files`.

    A listed path is only looked up in `files`, and never opened directly.
    """
    images = filter_by_suffix(files, *IMAGE_SUFFIXES)
    locator = _ImageLocator(root, images, records_by_file)
    directory_splits = infer_directory_splits({"", *map(get_directory, images)})
    file_splits = infer_file_splits([*records_by_file])

    entries, annotations = [], {}
    for file, records in records_by_file.items():
        basename_counts = Counter(map(get_basename, {record.name for record in records}))
        for name, annotation, coco_id, declared_split, is_draft in records:
            endings, split = list_path_suffixes(name), declared_split or file_splits[file]
            if len(endings) > 1 and basename_counts[endings[-1]] > 1:
                endings.pop()  # The base name alone is ambiguous.
            path = locator.locate_image(file, name, endings, split)
            path_stem = _strip_image_suffix(path or endings[0])
            if not any(file_splits.values()):
                split = split or directory_splits.get(get_directory(path or ""))
            entry = Entry(
                path_stem,
                path,
                None if annotation is None else file,
                split,
                coco_id,
                draft=is_draft and annotation is not None,
                listed_name=name,
            )
            if (key := _get_entry_key(entry)) in annotations:
                raise InputError(f"{root / file}: image {name!r} is listed twice; list it once")
            entries.append(entry)
            annotations[key] = annotation or RawAnnotation()
    return Source(
        format_description, root, files, entries, lambda entry: annotations[_get_entry_key(entry)]
    )


class _ImageLocator:
    """Finds the file among `images` that each name in `records_by_file` refers to."""

    def __init__(
        self, root: Path, images: list[str], records_by_file: Mapping[str, Sequence[ImageRecord]]
    ) -> None:
        self._root, self._renamed = root, RenamedImages(images)
        self._images_by_ending = defaultdict(list)
        for image in images:
            for ending in list_path_suffixes(normalize_name(image)):
                self._images_by_ending[ending].append(image)
                self._images_by_ending[strip_suffix(ending)].append(image)
        names = [(file, item.name) for file, items in records_by_file.items() for item in items]
        self._siblings = SiblingDirectories(
            root,
            images,
            records_by_file,
            {normalize_name(_strip_image_suffix(get_basename(name))) for _, name in names},
            {_resolve_directory(file, name) for file, name in names if name != get_basename(name)},
        )

    def locate_image(
        self, file: str, name: str, endings: list[str], split: str | None
    ) -> str | None:
        """Return the image nearest to `file` among those that match the longest of `endings`."""
        for ending in endings:
            matches = self._images_by_ending.get(normalize_name(ending), [])
            if candidates := self._exclude_siblings(file, name, split, matches):
                exact = [image for image in candidates if ending in image]
                return self._choose_nearest(file, name, split, exact or candidates)
        if candidates := self._find_renamed(file, name, split, endings):
            return self._choose_nearest(file, name, split, candidates)
        if ".." in endings[0].split("/"):
            raise InputError(
                f"{self._root / file}: image {endings[0]!r} points outside the dataset; "
                f"move it under {self._root}"
            )
        return None

    def _find_renamed(
        self, file: str, name: str, split: str | None, endings: list[str]
    ) -> list[str]:
        basename = get_basename(name)
        if endings[-1] != basename:
            return []
        directory, originals = self._renamed.find_originals(_strip_image_suffix(basename))
        if (suffix := get_suffix(basename)) in IMAGE_SUFFIXES:
            originals = filter_by_suffix(originals, suffix)
        if directory or has_hash_prefix(basename):  # The directory of a copy is the tool's own.
            name = posixpath.join(directory, basename)
        return self._exclude_siblings(file, name, split, originals)

    def _exclude_siblings(
        self, file: str, name: str, split: str | None, images: list[str]
    ) -> list[str]:
        directory, file_stem = _resolve_directory(file, name), strip_suffix(get_basename(file))
        # `cam1.json` is for the directory `cam1`, but `val.json` may select images from `train`.
        ancestors = self._siblings.image_ancestors
        if (
            name == get_basename(name)
            and not ancestors.isdisjoint((file_stem, f"images/{file_stem}", strip_suffix(file)))
            and not parse_split_name(file_stem)
        ):
            directory = strip_suffix(file)
        # If images are moved to a new split, its file may keep their former paths.
        is_moved = split and parse_split_name(directory) not in (None, split)
        are_distinct = self._siblings.are_distinct
        return [
            image
            for image in images
            if not are_distinct(directory, get_directory(image))
            or (is_moved and parse_split_name(get_directory(image)) == split)
        ]

    def _choose_nearest(self, file: str, name: str, split: str | None, images: list[str]) -> str:
        if len(images) == 1:
            return images[0]
        distances = {image: _compute_path_distance(file, split, image) for image in images}
        min_distance = min(distances.values())
        nearest, *ties = (image for image in images if distances[image] == min_distance)
        for image in ties:
            if not filecmp.cmp(self._root / nearest, self._root / image, shallow=False):
                raise InputError(
                    f"{self._root / file}: image {name!r} may be {nearest} or {image}; "
                    "write its full path in that file, or move the wrong image away"
                )
        return nearest


def _strip_image_suffix(name: str) -> str:
    return strip_suffix(name) if get_suffix(name) in IMAGE_SUFFIXES else name


def _resolve_directory(file: str, name: str) -> str:
    """Return the directory of an image that `file` lists as `name`, as if nothing had moved."""
    directory = get_directory(name.replace("\\", "/"))
    return posixpath.normpath(posixpath.join(get_directory(file), directory))


def _get_entry_key(entry: Entry) -> tuple[object, ...]:
    return entry.file, entry.image, entry.listed_name, entry.split, entry.coco_id


def _compute_path_distance(file: str, split: str | None, image: str) -> tuple[bool, int, int]:
    """Return a sort key that is lower the likelier annotation `file` is to refer to `image`."""
    file_parts, image_parts = (
        set(get_image_group(get_directory(path)).split("/")) - {""} for path in (file, image)
    )
    is_other_split = parse_split_name(get_directory(image)) != split
    return is_other_split, -len(file_parts & image_parts), len(image_parts - file_parts)
