"""Finds image-level labels, and combines them with a dataset's boxes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from esslocal.datasets.conflicts import resolve_conflicts
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.image_matching import Entry, Source, filter_images
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_by_suffix, get_basename, strip_suffix

IMAGE_LEVEL_FORMATS = {
    "class-lists": "class_lists",
    "label-csv": "label_csv",
    "class-directories": "class_directories",
}
"""The module of each format, in order of precedence."""
DRAFT_REASON = "as drafts that nobody has checked"


def find_image_level_source(root: Path, files: list[str], format_name: str = "") -> Source | None:
    """Return the image-level labels of a directory with no boxes, in `format_name` or any."""
    names = [format_name] if format_name else [*IMAGE_LEVEL_FORMATS]
    if not format_name and _has_unread_annotations(files):
        names.remove("class-directories")
    return next(filter(None, (_read_format(name, root, files) for name in names)), None)


def add_image_labels(boxes: Source, for_every_image: bool) -> Source:
    """Return `boxes`, with image-level labels for the images that have no box annotation.

    Only labels that share a class with the boxes are used, so that a table of metadata or a set of
    batch directories is not mistaken for labels. With `for_every_image`, the labels that files
    state for the other images are kept in `Source.image_labels`.
    """
    annotated_images = {entry.image for entry in boxes.entries if entry.labelled}
    if not for_every_image and annotated_images.issuperset(filter_images(boxes.files)):
        return boxes
    box_files = {entry.file for entry in boxes.entries} | boxes.skipped_files.keys()
    other_files = [file for file in boxes.files if file not in box_files]
    for name in IMAGE_LEVEL_FORMATS:
        try:
            labels = _read_format(name, boxes.root, other_files)
        except InputError as error:
            if not annotated_images or (for_every_image and name == "class-lists"):
                raise
            boxes = replace(boxes, warnings=[*boxes.warnings, f"not read: {error}"])
            continue
        if labels and (entries := _select_entries(boxes, labels)):
            merged = _merge_sources(boxes, labels, entries)
            if not for_every_image or name == "class-directories":
                return merged
            stated = {entry.image: labels.read(entry) for entry in entries if entry.image}
            return replace(merged, image_labels=stated)
    return boxes


def _read_format(name: str, root: Path, files: list[str]) -> Source | None:
    if name == "label-csv" and not filter_by_suffix(files, "csv", "tsv"):
        return None
    module = import_module(f"esslocal.formats.annotations.{IMAGE_LEVEL_FORMATS[name]}")
    source: Source | None = module.find_dataset(root, files)
    return source and resolve_conflicts(replace(source, format=name))


def _has_unread_annotations(files: list[str]) -> bool:
    """Return whether `files` look like a box dataset that is incomplete or further down."""
    stems = {get_basename(strip_suffix(image)) for image in filter_images(files)}
    label_stems = {
        get_basename(strip_suffix(file)) for file in filter_by_suffix(files, "txt", "xml", "json")
    }
    has_yaml = any(file.endswith("/data.yaml") for file in files)
    return has_yaml or 2 * len(stems & label_stems) > len(stems)


def _iter_box_classes(source: Source) -> Iterator[str]:
    for entry in source.entries:
        with suppress(InputError):  # Reading its split reports it.
            objects = source.read(entry).objects if entry.file else ()
            yield from (casefold_label(raw_object.label) for raw_object in objects)


def _select_entries(boxes: Source, labels: Source) -> list[Entry]:
    """Return the labelled entries of `labels` that describe the same classes as `boxes`."""
    keys_by_entry = {
        entry: {*map(casefold_label, labels.read(entry).image_labels or ())}
        for entry in labels.entries
        if entry.image_level
    }
    if labels.format == "class-lists":
        return [*keys_by_entry]
    box_keys = set(_iter_box_classes(boxes))
    if box_keys and all(box_keys.isdisjoint(keys) for keys in keys_by_entry.values()):
        return []
    if labels.format != "class-directories":
        return [*keys_by_entry]
    # Beside annotated directories, one that is not named after a class holds new images.
    annotated_images = {entry.image for entry in boxes.entries if entry.labelled}
    annotated_splits = {entry.split for entry in labels.entries if entry.image in annotated_images}
    return [
        entry
        for entry, keys in keys_by_entry.items()
        if keys <= box_keys or entry.split not in annotated_splits
    ]


def _merge_sources(boxes: Source, labels: Source, entries: Sequence[Entry]) -> Source:
    """Return `boxes` with those of `entries`, from `labels`, whose images it does not label."""
    annotated_images = {entry.image for entry in boxes.entries if entry.labelled}
    known_stems = {get_basename(entry.path_stem) for entry in boxes.entries}
    added = [
        entry
        for entry in entries
        if (
            entry.image not in annotated_images
            if entry.image
            else entry.path_stem not in known_stems
        )
    ]
    boxes = replace(boxes, split_lists=labels.split_lists | boxes.split_lists)
    if not added:
        return boxes
    replaced_images = {entry.image for entry in added if entry.image} | {*labels.skipped_files}
    kept = [
        entry for entry in boxes.entries if entry.labelled or entry.image not in replaced_images
    ]
    kept_files = {entry.file for entry in kept}
    drafts = [entry.file for entry in boxes.entries if entry.file and entry.file not in kept_files]
    descriptions = [boxes.format_description] * bool(annotated_images) + [labels.format_description]
    return replace(
        boxes,
        format_description=" and ".join(descriptions),
        entries=kept + added,
        read=lambda entry: (labels if entry.image_level else boxes).read(entry),
        category_ids=boxes.category_ids if annotated_images else {},
        skipped_files=labels.skipped_files
        | boxes.skipped_files
        | dict.fromkeys(drafts, DRAFT_REASON),
        warnings=[*boxes.warnings, *labels.warnings],
    )
