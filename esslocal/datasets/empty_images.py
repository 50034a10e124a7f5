"""Decides whether an image with no shapes is a background or has not been labelled yet.

Most formats hold an annotation only once a person has saved it, so an empty one is a background.
A task export instead has an annotation for every image of the task, and records no progress. There
the evidence is the order: annotators work through a task from its start.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Literal

from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.settings import EmptyImages
from esslocal.utils import limits
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.paths import get_basename, get_directory
from esslocal.utils.text_io import read_bytes, read_file_head

_Status = Literal["background", "unlabelled", "undecided"]

_BACKGROUND_WORD = re.compile(r"(?i)(?<![a-z])(backgrounds?|bg|neg(atives?)?|empty|blank)(?![a-z])")
_COCO_EXPORT_MARKER = re.compile(rb'"occluded"|"Label Studio"|"flickr_url":\s*""')
_CVAT_YOLO_DIRECTORY = re.compile(r"(^|/)obj_\w+_data/")
_SIGNIFICANCE_LEVEL = 0.01
"""The significance level for a run of empty images, given the rate among the other images."""
_MIN_UNDECIDED_COUNT = 4
_MAX_EXPORT_EMPTY_FRACTION = 1 / 3
"""The largest fraction of scattered empty images in a task export that count as backgrounds."""
_MAX_COCO_EMPTY_FRACTION = 1 / 2
"""The same for a COCO file of unknown origin."""


def resolve_empty_images(source: Source, empty_images: EmptyImages) -> Source:
    """Return `source` with its unlabelled images as placeholders, and ambiguous ones marked.

    `empty_images` is the setting `data.empty_images`.
    """
    if empty_images == "background" or source.format == "label-studio":  # It records submissions.
        return source
    tasks = defaultdict(list)
    for entry in source.entries:
        if entry.file or source.implicit_backgrounds:
            task = entry.file if entry.listed_name else get_directory(entry.path_stem)
            tasks[task, entry.split].append(entry)
    is_export = source.format == "cvat" or _is_directory_export(source)
    if empty_images == "auto" and not is_export and source.format != "coco":
        return source

    changes, skipped_files, backgrounds = {}, {}, []
    for entries in tasks.values():
        if not entries[0].listed_name:
            entries.sort(key=lambda entry: entry.path_stem)
        for entry, status in _classify_empty_images(source, entries, empty_images, is_export):
            if status == "background":
                backgrounds.append(entry.path_stem)
                continue
            if status == "undecided":
                changes[entry] = entry._replace(undecided=True)
                continue
            changes[entry] = entry._replace(file=None, placeholder=entry.file or entry.path_stem)
            if entry.file:
                skipped_files[entry.file] = (
                    "as empty annotations of images that are not labelled yet"
                )
    return replace(
        source,
        entries=[changes.get(entry, entry) for entry in source.entries],
        skipped_files=source.skipped_files | skipped_files,
        warnings=[*source.warnings, *_describe_backgrounds(backgrounds)],
    )


def _describe_backgrounds(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield (
            "listed with no boxes among annotated images, so treated as background: "
            f"{format_count(len(names), 'image')}, such as {names[0]}"
        )


def describe_undecided(source: Source) -> str:
    """Return the error message for the entries of `source` that are marked `undecided`."""
    entries = [entry for entry in source.entries if entry.undecided]
    return (
        f"{source.root / (entries[0].file or '')}: no boxes in "
        f"{format_count(len(entries), 'image')}, such as {get_basename(entries[0].path_stem)}, and "
        f"{source.format_description} does not record whether they are backgrounds or not labelled "
        "yet. Pass --set data.empty_images=background to use them "
        "as negatives, or --set data.empty_images=unlabelled to exclude them (for check, prelabel "
        "and evaluate --results, the option is --empty-images)"
    )


def _is_directory_export(source: Source) -> bool:
    """Return whether a dataset with one file per image has the layout of a task export."""
    files = set(source.files)
    if source.format == "voc":
        return "labelmap.txt" in files or "ImageSets/Main/default.txt" in files
    if source.format != "yolo":
        return False
    list_files = (file for paths in source.split_lists.values() for file in paths)
    return (
        "notes.json" in files  # Label Studio writes it.
        or any(_CVAT_YOLO_DIRECTORY.search(file) for file in files)
        or any(
            read_file_head(source.root / file).startswith(b"data/images/") for file in list_files
        )
    )


def _is_coco_export(source: Source, file: str) -> bool:
    content = read_bytes(source.root / file, limits.MAX_JSON_BYTES)
    return get_basename(file) == "instances_default.json" or bool(
        _COCO_EXPORT_MARKER.search(content)
    )


def _has_no_shapes(source: Source, entry: Entry) -> bool:
    with suppress(InputError):  # Reading the split reports it.
        annotation = source.read(entry) if entry.file else None
        return not (annotation and (annotation.objects or annotation.skipped_shapes))
    return False


def _classify_empty_images(
    source: Source, entries: Sequence[Entry], empty_images: EmptyImages, is_export: bool
) -> Iterator[tuple[Entry, _Status]]:
    """Yield the status of the empty images among `entries`, which are one task's, in order."""
    # Drafts and reviewed drafts are no evidence of how far the annotator got.
    entries = [entry for entry in entries if not (entry.draft or entry.reviewed)]
    is_empty = {entry: _has_no_shapes(source, entry) for entry in entries}
    if empty_images == "unlabelled":
        yield from ((entry, "unlabelled") for entry in entries if is_empty[entry])
        return
    if not any(
        _BACKGROUND_WORD.search(entry.path_stem) for entry in entries if not is_empty[entry]
    ):
        entries = [entry for entry in entries if not _BACKGROUND_WORD.search(entry.path_stem)]
    runs = [list(run) for empty, run in groupby(entries, is_empty.__getitem__) if empty]
    if not runs:
        return
    image_count, empty_count = len(entries), sum(map(len, runs))
    has_tail = is_empty[entries[-1]] and _is_significant(len(runs[-1]), empty_count, image_count, 1)

    if is_export or _is_coco_export(source, str(entries[0].file)):
        if has_tail:
            tail = runs.pop()
            yield from ((entry, "unlabelled") for entry in tail)
            image_count, empty_count = image_count - len(tail), empty_count - len(tail)
        max_run_length = max(map(len, runs), default=0)
        is_ambiguous = empty_count > _MAX_EXPORT_EMPTY_FRACTION * image_count or (
            max_run_length >= _MIN_UNDECIDED_COUNT
            and _is_significant(max_run_length, empty_count, image_count, image_count)
        )
    else:
        max_fraction = _MAX_EXPORT_EMPTY_FRACTION if has_tail else _MAX_COCO_EMPTY_FRACTION
        is_ambiguous = empty_count > max_fraction * image_count
    if empty_count >= _MIN_UNDECIDED_COUNT:
        empty_status: _Status = "undecided" if is_ambiguous else "background"
        yield from ((entry, empty_status) for run in runs for entry in run)


def _is_significant(length: int, empty_count: int, image_count: int, position_count: int) -> bool:
    """Return whether a run of `length` empty images is improbable at the other images' rate.

    The rate has Laplace smoothing. `position_count` is the number of positions that were searched.
    """
    rate = (empty_count - length + 1) / (image_count - length + 2)
    return length > 1 and position_count * rate**length < _SIGNIFICANCE_LEVEL
