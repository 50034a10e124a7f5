"""Classifies every image and label file of a dataset as used, or as excluded for a reason."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from esslocal.datasets.dataset import Dataset
from esslocal.datasets.image_level import DRAFT_REASON
from esslocal.formats.annotations.image_matching import Entry
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    get_basename,
    get_directory,
    strip_suffix,
)

UNUSED_SPLIT_REASON = "in the unused split"
NO_SPLIT_REASON = "in no split (to train on a directory, pass --train-split train+DIRECTORY)"
_UNLABELLED_REASON = "with no annotation"
_SAME_STEM_REASON = "since another image of the same name has the annotation"

_MAX_UNCOLLAPSED_FILES = 10
"""A wholly excluded directory with more files than this is reported as one name."""


class FileUsage(NamedTuple):
    """A dataset's images and label files, as paths relative to its root."""

    files: set[str]
    used: set[str]
    excluded: dict[str, list[str]]
    """The unused files by reason, a phrase that follows the word "excluded"."""

    def collapse_directories(self, files: Collection[str]) -> list[str]:
        """Return `files`, with one name for each large directory that has no other files."""
        totals = Counter(map(get_directory, self.files))
        collapsed = {
            directory: count
            for directory, count in Counter(map(get_directory, files)).items()
            if directory and totals[directory] == count > _MAX_UNCOLLAPSED_FILES
        }
        names = [f"{directory}/ (all {count:,})" for directory, count in sorted(collapsed.items())]
        return names + [file for file in files if get_directory(file) not in collapsed]


def compute_file_usage(
    dataset: Dataset, used_entries: Iterable[Entry], reasons: Mapping[Entry, str] | None = None
) -> FileUsage:
    """Give a reason for every image and label file that does not belong to `used_entries`.

    The files come from the directory listing, so one that a reader ignores is reported too.
    `reasons` has the caller's reason for each entry that it excluded.
    """
    source = dataset.source
    images = filter_by_suffix(source.files, *IMAGE_SUFFIXES)
    image_names = {get_basename(name) for image in images for name in (image, strip_suffix(image))}
    label_files = [
        file
        for file in filter_by_suffix(source.files, "xml", "txt", "json")
        if get_basename(strip_suffix(file)) in image_names
    ]
    annotated_stems = {entry.path_stem for entry in source.entries if entry.file}

    # Each later reason is more specific, and overrides the earlier ones.
    reason_by_file = dict.fromkeys(
        label_files, f"as label files that {source.format_description} does not read"
    )
    reason_by_file |= {
        image: _SAME_STEM_REASON if strip_suffix(image) in annotated_stems else _UNLABELLED_REASON
        for image in images
    }
    reason_by_file |= source.skipped_files
    used = {file for entry in used_entries for file in _list_entry_files(entry)}
    unused = [entry for entry in source.entries if not used.issuperset(_list_entry_files(entry))]
    split_by_image = _map_images_to_splits(dataset) if unused else {}
    for entry in unused:
        if split := split_by_image.get(entry.image or entry.path_stem):
            reason = f"{UNUSED_SPLIT_REASON} {split}"
        elif entry.labelled:
            reason = NO_SPLIT_REASON
        else:
            reason = DRAFT_REASON if entry.draft else _UNLABELLED_REASON
        reason_by_file |= dict.fromkeys(_list_entry_files(entry), reason)
    for entry, reason in (reasons or {}).items():
        reason_by_file |= dict.fromkeys(_list_entry_files(entry), reason)

    excluded = defaultdict(list)
    for file in sorted(reason_by_file.keys() - used):
        excluded[reason_by_file[file]].append(file)
    return FileUsage(reason_by_file.keys() | used, used, dict(excluded))


def _list_entry_files(entry: Entry) -> list[str]:
    """Return an entry's files. A listed image that is missing appears as its expected stem."""
    if entry.image or not entry.file or strip_suffix(entry.file) == entry.path_stem:
        return [file for file in (entry.image, entry.file) if file]
    return [entry.path_stem, entry.file]


def _map_images_to_splits(dataset: Dataset) -> dict[str, str]:
    """Map the path of each labelled image to the split with the shortest name that has it."""
    split_by_image: dict[str, str] = {}
    for split in sorted(dataset.splits, key=len, reverse=True):
        with suppress(InputError):  # An unused split list may be invalid.
            entries = dataset.split_index.get_members(split).values()
            split_by_image |= {
                entry.image or entry.path_stem: split for entry in entries if entry.labelled
            }
    return split_by_image
