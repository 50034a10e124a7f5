"""Warnings about what is excluded from a dataset, and about ambiguities in reading it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from esslocal.boxes import Annotation
from esslocal.datasets.dataset import Dataset
from esslocal.datasets.file_usage import (
    UNUSED_SPLIT_REASON,
    FileUsage,
    compute_file_usage,
)
from esslocal.datasets.holdout import ImageGroups
from esslocal.datasets.image_level import DRAFT_REASON
from esslocal.datasets.plausibility import find_implausibilities
from esslocal.formats.annotations.image_matching import Entry
from esslocal.formats.annotations.sibling_directories import are_named_differently
from esslocal.images.decoding import is_orientation_ambiguous
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.paths import IMAGE_SUFFIXES, filter_by_suffix, get_directory

_MAX_LISTED_NAMES = 5
_ABSOLUTE_PATH = re.compile(r"/|\w+:")
_DRAFT_ADVICE = "correct them, or accept them with `prelabel --accept`"


def list_scoring_warnings(
    dataset: Dataset,
    split: str,
    images: Sequence[Annotation],
    reasons: Mapping[Entry, str] | None = None,
) -> list[str]:
    """Return the warnings for scoring external results on `images`, which belong to `split`.

    `reasons` is as for `compute_file_usage`. The files of other splits are not reported.
    """
    members = dataset.split_index.get_members(split)
    usage = compute_file_usage(dataset, [members[image.id] for image in images], reasons)
    excluded = {
        reason: files
        for reason, files in usage.excluded.items()
        if not reason.startswith(UNUSED_SPLIT_REASON)
    }
    return list_warnings(dataset, images, FileUsage(usage.files, usage.used, excluded))


def list_warnings(dataset: Dataset, images: Sequence[Annotation], usage: FileUsage) -> list[str]:
    """Return the warnings about how `images` were read, and about excluded files and shapes."""
    return [
        *describe_ambiguities(dataset, images),
        *_describe_excluded_files(usage),
        *_describe_skipped_shapes(dataset, images),
    ]


def describe_implausibilities(
    dataset: Dataset, images: Sequence[Annotation], groups: ImageGroups
) -> Iterator[str]:
    """Yield a warning for each result of `find_implausibilities`."""
    for kind, locations, advice, _ in find_implausibilities(dataset, images, groups):
        yield f"{kind.lower()}: {_format_names(locations)}; {advice}"


def _describe_excluded_files(usage: FileUsage) -> Iterator[str]:
    for reason, files in usage.excluded.items():
        image_count = len(filter_by_suffix(files, *IMAGE_SUFFIXES))
        counts = {"image": image_count, "label file": len(files) - image_count}
        amount = " and ".join(format_count(count, noun) for noun, count in counts.items() if count)
        message = f"excluded, {reason}: {amount}"
        if not reason.startswith(UNUSED_SPLIT_REASON):
            message += f": {_format_names(usage.collapse_directories(files))}"
        yield f"{message}; {_DRAFT_ADVICE}" if reason == DRAFT_REASON else message


def _describe_skipped_shapes(dataset: Dataset, images: Sequence[Annotation]) -> Iterator[str]:
    if shapes := [shape for image in images for shape in dataset.skipped_shapes.get(image.id, ())]:
        count = format_count(len(shapes), "shape")
        yield f"excluded, with no box: {count}: {_format_names(shapes)}"


def describe_ambiguities(dataset: Dataset, images: Sequence[Annotation]) -> Iterator[str]:
    """Yield a warning for each ambiguity that was resolved in reading `images`."""
    yield from dataset.source.warnings
    entries = dataset.source.entries
    yield from _describe_moved_images(entries)
    if names := [entry.path_stem for entry in entries if entry.placeholder]:
        yield (
            "exported with no boxes, and treated as not labelled yet: "
            f"{format_count(len(names), 'image')}, such as {names[0]}; `esslocal prelabel` drafts "
            "them. If they are backgrounds, pass --set data.empty_images=background"
        )
    for key, count in Counter(key for entry in entries for key in entry.draft_classes).items():
        yield (
            f"class {key!r} has only unchecked drafts in {format_count(count, 'labelled image')}; "
            f"{_DRAFT_ADVICE}"
        )
    if name := dataset.split_index.ignored_split:
        yield (
            f"only some annotations are marked {name!r}, so it is not treated as a split, and a "
            "fifth of all images is held out; to split by directory or file, pass "
            "--train-split A/ --test-split B/"
        )
    if ids := [image.id for image in images if image.id in dataset.split_index.background_ids]:
        yield (
            "listed with no label file, so treated as background, as YOLO does: "
            f"{format_count(len(ids), 'image')}, such as {ids[0]}"
        )
    if ids := [image.id for image in images if image.id in dataset.resized_ids]:
        yield (
            "resized since they were labelled, so their boxes are scaled to fit: "
            f"{format_count(len(ids), 'image')}: {_format_names(ids)}"
        )
    if ids := find_ambiguous_orientations(dataset, images):
        yield (
            "rotated by an EXIF orientation tag, though the labels may refer to the stored pixels: "
            f"{format_count(len(ids), 'image')}: {_format_names(ids)}. Inspect them with "
            "`esslocal check --draw`; then pass --set data.exif=stored if the boxes are misplaced, "
            "or data.exif=upright if not"
        )


def _describe_moved_images(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield a warning if labels for one directory are matched to images in an unrelated one."""
    counts = Counter(
        (
            get_directory((entry.listed_name or entry.file).replace("\\", "/")),
            get_directory(entry.image),
        )
        for entry in entries
        if entry.file and entry.image
    )
    # An absolute path or a URL comes from another machine or a labelling tool.
    pairs = [
        pair
        for pair in counts
        if not _ABSOLUTE_PATH.match(pair[0]) and are_named_differently(*pair)
    ]
    if pairs:
        yield (
            f"labels for {pairs[0][0]}/ are matched by file name to images in {pairs[0][1]}/: "
            f"{format_count(sum(counts[pair] for pair in pairs), 'image')} in all; confirm with "
            "`esslocal check --draw` that they are the same images"
        )


def find_ambiguous_orientations(dataset: Dataset, images: Sequence[Annotation]) -> list[str]:
    """Return the ids of EXIF-rotated images whose labels could refer to either orientation."""

    def find_ambiguous_ids(images: Sequence[Annotation]) -> list[str]:
        ids = []
        for image in images:
            size = None if image.id in dataset.unsized_ids else image.size
            with suppress(InputError):  # The run reports an unreadable image.
                if image.image and image.labels and is_orientation_ambiguous(image.image, size):
                    ids.append(image.id)
        return ids

    if dataset.decoding.exif != "auto":
        return []
    return dataset.compute_cached(find_ambiguous_ids, images)


def _format_names(names: Sequence[str]) -> str:
    """Join the first few `names`, and refer to `esslocal check` for the others."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if (omitted_count := len(names) - _MAX_LISTED_NAMES) > 0:
        text += f" and {omitted_count:,} more, which `esslocal check` lists"
    return text
