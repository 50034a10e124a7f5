"""Detects a dataset's annotation formats, and combines them."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from esslocal.datasets.conflicts import get_priority, resolve_conflicts
from esslocal.datasets.drafts.manifest_matching import mark_drafts
from esslocal.datasets.empty_images import resolve_empty_images
from esslocal.datasets.image_level import (
    IMAGE_LEVEL_FORMATS,
    add_image_labels,
    find_image_level_source,
)
from esslocal.formats.annotations.image_matching import Entry, Source, filter_images
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.split_names import find_voc_split_lists
from esslocal.images.decoding import try_read_image_size
from esslocal.images.value_range import Decoding
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_by_suffix, get_suffix, list_files, sample_evenly
from esslocal.utils.types import Array

ANNOTATION_FORMATS = {
    "voc": ("voc", "xml"),
    "pascal": ("pascal", "txt"),
    "coco": ("coco", "json"),
    "yolo": ("yolo", "txt", "yaml", "yml"),
    "labelme": ("labelme", "json"),
    "cvat": ("cvat", "xml"),
    "label-studio": ("label_studio", "json", "csv", "tsv"),
    "csv": ("csv", "csv", "tsv"),
}
"""Each format's module name, then its file suffixes. The module is imported only if one occurs."""

_FORMAT_BY_SUFFIX = {"json": "coco", "xml": "cvat", "csv": "csv", "tsv": "csv"}
"""The format of a multi-image annotation file that is given as the dataset."""
_ARCHIVE_SUFFIXES = ("zip", "tar", "tgz", "tar.gz", "tar.bz2", "tar.xz", "7z", "rar")
_COMPARISON_SAMPLE_SIZE = 50
"""The number of images on which two formats must agree. More would slow every command."""
_BOX_TOLERANCE_PIXELS = 2
"""The difference that rounding and 0- or 1-based coordinates can make to a converted box."""

ImageLabelUse = Literal["never", "fallback", "supplement", "prefer"]
"""When image-level labels are read: never; only if there are no box annotations; for each image
that has none; or for every image that they describe."""


class NoAnnotationsError(InputError):
    """A directory has no annotations in any format."""


def is_existing_dataset(path: Path) -> bool:
    """Return whether `path`, or the directory of a `DIRECTORY:FORMAT` path, exists."""
    return path.exists() or bool(_parse_format_suffix(path))


def find_source(
    path: Path, empty_images: EmptyImages = "auto", image_labels: ImageLabelUse = "never"
) -> Source:
    """Return the dataset in a directory, in `DIRECTORY:FORMAT`, or in one annotation file.

    `empty_images` is the setting `data.empty_images`.
    """
    if parsed := _parse_format_suffix(path):
        directory, format_name = parsed
        return _find_in_directory(directory.resolve(), format_name, empty_images, image_labels)
    if path.is_dir():
        return _find_in_directory(path.resolve(), "", empty_images, image_labels)
    path, suffix = path.parent.resolve() / path.name, get_suffix(path.name)
    if path.is_file() and suffix in ("yaml", "yml"):
        return _prepare_source("yolo", _import_format("yolo").from_yaml(path), empty_images)
    if path.is_file() and suffix in _FORMAT_BY_SUFFIX:
        format_name = _FORMAT_BY_SUFFIX[suffix]
        if format_name != "cvat" and _import_format("label-studio").is_export(path):
            format_name = "label-studio"
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        file, files = path.relative_to(root).as_posix(), list_files(root, depth=3)
        if format_name == "csv" and image_labels != "never":
            from esslocal.formats.annotations import label_csv

            if labels := label_csv.from_file(root, files, file):
                return resolve_conflicts(replace(labels, format="label-csv"))
        source = _import_format(format_name).from_files(root, files, [file])
        return _prepare_source(format_name, source, empty_images)
    if path.is_file() and filter_by_suffix([path.name], *_ARCHIVE_SUFFIXES):
        raise InputError(f"{path}: is an archive; extract it, and give the extracted directory")
    cause = "not a dataset" if path.exists() else "no such directory"
    raise InputError(
        f"{path}: {cause}; give a dataset directory, a YOLO data.yaml, or a COCO, CVAT, "
        "Label Studio or CSV file"
    )


def read_in_pixels(source: Source, entry: Entry, decoding: Decoding) -> RawAnnotation:
    """Read an entry's annotation, and convert any normalized coordinates to pixels."""
    raw = source.read(entry)
    if raw.normalized:
        return raw.to_pixels(try_read_image_size(source.root / str(entry.image), decoding))
    return raw


def _parse_format_suffix(path: Path) -> tuple[Path, str] | None:
    """Split `DIRECTORY:FORMAT` into its parts; return None for any other path."""
    directory, _, format_name = str(path).rpartition(":")
    is_format = format_name in ANNOTATION_FORMATS or format_name in IMAGE_LEVEL_FORMATS
    has_suffix = is_format and directory and not path.exists()
    return (Path(directory), format_name) if has_suffix and Path(directory).is_dir() else None


def _import_format(format_name: str) -> ModuleType:
    return import_module(f"esslocal.formats.annotations.{ANNOTATION_FORMATS[format_name][0]}")


def _find_in_directory(
    root: Path, format_name: str, empty_images: EmptyImages, image_labels: ImageLabelUse
) -> Source:
    """Return the dataset in `root`, in the format `format_name` or, if that is empty, in any."""
    files = list_files(root)
    voc_roots = sorted({file.partition("ImageSets/")[0] for file in files if "ImageSets/" in file})
    if voc_roots and (prefix := voc_roots[0]):  # VOCdevkit has one dataset per year.
        if len(voc_roots) > 1:
            raise InputError(f"{root}: holds several datasets ({', '.join(voc_roots)}); name one")
        if (root / prefix).is_dir():
            nested = _find_in_directory(root / prefix, format_name, empty_images, image_labels)
            to_root = "../" * prefix.count("/")
            outer_files = [to_root + file for file in files if not file.startswith(prefix)]
            return replace(nested, files=nested.files + outer_files)

    suffixes, sources, errors = set(map(get_suffix, files)), {}, []
    skipped_files: dict[str, str] = {}
    for name, (_, *format_suffixes) in ANNOTATION_FORMATS.items():
        if format_name not in ("", name) or suffixes.isdisjoint(format_suffixes):
            continue
        try:
            source = _import_format(name).find_dataset(root, files)
            if source and source.entries:
                sources[name] = _prepare_source(name, source, empty_images)
            elif source:
                skipped_files |= source.skipped_files
        except InputError as error:
            errors.append(error)
    combined = _combine_formats(root, sources) if sources else None
    # An unreadable format is an error unless another format annotates every image.
    if errors and not (combined and _is_fully_annotated(combined)):
        raise errors[0]
    if not combined:
        is_allowed = image_labels != "never" and format_name not in ANNOTATION_FORMATS
        if is_allowed and (labels := find_image_level_source(root, files, format_name)):
            return replace(
                labels,
                split_lists=labels.split_lists or find_voc_split_lists(files),
                skipped_files=skipped_files | labels.skipped_files,
            )
        nested_yaml = next((file for file in files if file.endswith("/data.yaml")), None)
        archives = filter_by_suffix(files, *_ARCHIVE_SUFFIXES)
        raise NoAnnotationsError(
            f"{root}: found no annotations; it needs VOC or CVAT XML, COCO, labelme or Label "
            "Studio JSON, a CSV of boxes, PASCAL 1.00 text, or images with YOLO text and a class "
            "list (classes.txt, obj.names or data.yaml); or image-level labels, as a directory per "
            "class, a CSV of filename,label or VOC's per-class lists"
            + (f". To use {nested_yaml}, give its path" if nested_yaml else "")
            + (f". If they are in the archive {archives[0]}, extract it" if archives else "")
        )
    boxes = replace(
        combined,
        split_lists=combined.split_lists or find_voc_split_lists(files),
        warnings=[*combined.warnings, *(f"not read: {error}" for error in errors)],
        skipped_files=skipped_files | combined.skipped_files,
    )
    if image_labels in ("never", "fallback") or format_name:
        return boxes
    return add_image_labels(boxes, for_every_image=image_labels == "prefer")


def _is_fully_annotated(source: Source) -> bool:
    annotated_images = {entry.image for entry in source.entries if entry.file}
    return annotated_images.issuperset(filter_images(source.files))


def _prepare_source(format_name: str, source: Source, empty_images: EmptyImages) -> Source:
    """Mark the drafts and unlabelled images of a reader's `source`, and resolve its conflicts."""
    if format_name == "coco":
        source = _import_format("label-studio").select_latest_coco_images(source)
    source = mark_drafts(replace(source, format=format_name))
    return resolve_conflicts(resolve_empty_images(source, empty_images))


def _combine_formats(root: Path, sources: dict[str, Source]) -> Source:
    """Return the format that labels the most images, plus the images that only others label."""
    labelled = {
        name: {entry.image: entry for entry in source.entries if entry.labelled and entry.image}
        for name, source in sources.items()
    }
    has_files = {
        name: any(entry.file for entry in source.entries) for name, source in sources.items()
    }
    primary_name, *other_names = sorted(
        sources, key=lambda name: (-len(labelled[name]), not has_files[name])
    )
    primary_entries = labelled[primary_name]
    combined, covered_images = sources[primary_name], set(primary_entries)
    for name in other_names:
        other, images = sources[name], labelled[name].keys()
        conflict = None
        if (shared_images := images & covered_images) and images - covered_images:
            conflict = f"both label {min(shared_images)}, and each has images that the other lacks"
        elif images == primary_entries.keys():
            for image in sample_evenly(sorted(images), _COMPARISON_SAMPLE_SIZE):
                if not _is_conversion(
                    combined, primary_entries[image], other, labelled[name][image]
                ):
                    conflict = f"they differ on {image}"
                    break
        if conflict:
            raise InputError(
                f"{root}: holds labels in {combined.format_description} and in "
                f"{other.format_description}; {conflict}. Choose by naming the dataset as "
                f"{root}:{primary_name} or {root}:{name}"
            )
        advice = f"(to read those instead, name it as {root.name}:{name})"
        combined = _merge_sources(combined, other, advice)
        covered_images |= images
    return combined


def _is_conversion(source: Source, entry: Entry, other: Source, other_entry: Entry) -> bool:
    """Return whether two annotations have the same boxes, with or without the difficult ones."""

    def read_sorted_edges(source: Source, entry: Entry) -> list[Array]:
        raw = read_in_pixels(source, entry, Decoding())
        annotation = raw.to_annotation("", None, f"{source.root}/{entry.file}")
        variants = annotation.boxes, annotation.boxes[~annotation.difficult]
        return [np.sort(boxes, axis=0) for boxes in variants]

    try:
        variants = read_sorted_edges(source, entry)
        other_variants = read_sorted_edges(other, other_entry)
    except InputError:
        return False
    return any(
        first.shape == second.shape and (abs(first - second) <= _BOX_TOLERANCE_PIXELS).all()
        for first in variants
        for second in other_variants
    )


def _merge_sources(primary: Source, other: Source, advice: str) -> Source:
    """Return `primary`, with the annotations of `other` for the images that it does not label."""
    priorities = {entry.image: get_priority(entry)[:2] for entry in primary.entries if entry.image}
    added = {
        entry.image: entry
        for entry in other.entries
        if entry.file
        and entry.image
        and (entry.image not in priorities or get_priority(entry)[:2] > priorities[entry.image])
    }
    added_files = {entry.file for entry in added.values()}
    description, other_description = primary.format_description, other.format_description
    reason = f"since the dataset is read as {description}, not {other_description} {advice}"
    unused_files = {
        entry.file: reason
        for entry in other.entries
        if entry.file and entry.file not in added_files
    }
    return replace(
        primary,
        format_description=f"{description} and {other_description}" if added else description,
        entries=[entry for entry in primary.entries if entry.image not in added]
        + [*added.values()],
        read=lambda entry: (other if entry.file in added_files else primary).read(entry),
        skipped_files=other.skipped_files | unused_files | primary.skipped_files,
    )
