"""Writes drafts in the formats that list many images in one file.

A person's file is never edited. Drafts go in `NAME.drafts.SUFFIX` beside it, which joins its
split. That file keeps the images that a person has corrected or accepted in it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path

from esslocal.boxes import Detections
from esslocal.datasets.drafts.manifest import Version
from esslocal.datasets.drafts.manifest_matching import (
    Status,
    convert_annotation,
    get_entry_key,
    is_drafts_file,
)
from esslocal.datasets.drafts.paths import DraftPaths, get_listed_name
from esslocal.datasets.drafts.state import DraftState
from esslocal.datasets.drafts.versions import Draft, get_class_mask, get_draft_boxes
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.coco_writer import format_dataset
from esslocal.formats.annotations.csv import format_rows
from esslocal.formats.annotations.cvat_writer import format_cvat
from esslocal.formats.annotations.image_matching import Entry
from esslocal.formats.annotations.label_studio_writer import format_tasks
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.formats.results.writer import assign_category_ids
from esslocal.images.decoding import try_read_image_size
from esslocal.utils import limits
from esslocal.utils.errors import log
from esslocal.utils.overwrite import is_replaceable
from esslocal.utils.paths import get_suffix, strip_suffix
from esslocal.utils.text_io import read_bytes


class MultiImageWriter:
    """Formats draft files in `format_name`. The caller holds `state.lock_multi_image_files`."""

    def __init__(self, state: DraftState, format_name: str) -> None:
        self._state, self._format, self._root = state, format_name, state.source.root
        self._paths = DraftPaths(state.source, format_name)
        coco_ids = (
            entry.coco_id for entries in state.entries_by_file.values() for entry in entries
        )
        self._free_ids = count(
            max((image_id for image_id in coco_ids if isinstance(image_id, int)), default=0) + 1
        )
        self._files: dict[str, str] = {}
        self._has_tracks = cache(
            lambda file: b"<track" in read_bytes(self._root / file, limits.MAX_JSON_BYTES)
        )

    def get_file(self, image: str) -> str:
        """Return the file for the draft of `image`."""
        file = self._paths.get_drafts_file(image, self._get_example(image))
        if file not in self._files:
            alternatives = (
                f"{strip_suffix(file)}-{index}.{get_suffix(file)}" for index in count(2)
            )
            is_free = self._can_rewrite(file)
            self._files[file] = file if is_free else next(filter(self._can_rewrite, alternatives))
        return self._files[file]

    def find_repeated_labels(self, file: str, drafts: Mapping[str, Draft]) -> list[Entry]:
        """Return the labels that `file` must repeat, as CVAT's import deletes all others."""
        example = self._get_example(next(iter(drafts)))
        is_for_cvat = self._format == "cvat" or (
            self._format == "coco"
            and example is not None
            and b'"occluded"' in read_bytes(self._root / str(example.file), limits.MAX_JSON_BYTES)
        )
        return [
            entry
            for image, entry in (self._state.entries.items() if is_for_cvat else ())
            if entry.file not in (None, file)
            and image not in drafts
            and not entry.undecided
            and self.get_file(image) == file
        ]

    def format_file(
        self,
        file: str,
        drafts: Mapping[str, Draft],
        repeated: Sequence[Entry],
        classes: Sequence[str],
        category_ids: Mapping[str, int],
    ) -> bytes:
        """Return the content of `file`: `drafts`, the `repeated` labels, and what it must keep."""
        state, example = self._state, self._get_example(next(iter(drafts)))
        kept = [
            entry
            for entry in state.entries_by_file.get(file, ())
            if entry.image not in drafts and not is_redundant(state, entry)
        ]
        kept_images = {entry.image for entry in kept}
        kept += [entry for entry in repeated if entry.image not in kept_images]
        copied: dict[Path, dict[str, frozenset[str]]] = defaultdict(dict)
        identified_records: list[tuple[int | str, ImageDetections]] = []
        for entry in kept:
            if self._can_copy(entry, file):
                copied[self._root / str(entry.file)][entry.listed_name] = frozenset()
            else:
                identified_records.append(self._convert_entry(entry, None))
        if any(self._format != state.get_format(entry) for entry in repeated):
            log.warning("%s repeats the labels of another format as boxes alone", self._root / file)
        for image, draft in drafts.items():
            if draft.version.labels is None:
                identified_records.append(self._make_image_record(image, draft))
            elif self._can_copy(entry := state.entries[image], file):
                copied[self._root / str(entry.file)][entry.listed_name] = frozenset(
                    draft.version.classes
                )
                identified_records.append(self._make_image_record(image, draft))
            else:
                identified_records.append(self._convert_entry(entry, draft))

        records = [record for _, record in identified_records]
        labels = [*classes, *(label for record in records for label in record.detections.labels)]
        classes = [*{casefold_label(label): label for label in reversed(labels)}.values()][::-1]
        example_path = self._root / str(example.file) if example else None
        if self._format == "coco":
            ids_by_split = state.source.category_ids if state.source.format == "coco" else {}
            dataset_ids = ids_by_split.get(example.split if example else None)
            return format_dataset(
                identified_records,
                assign_category_ids(classes, dataset_ids or category_ids, 1),
                copied,
            )
        if self._format == "cvat":
            return format_cvat(records, classes, copied)
        if self._format == "csv":
            return format_rows(records, next(iter(copied), example_path), copied)
        return format_tasks(records, example_path)

    def _get_example(self, image: str) -> Entry | None:
        example, entry = self._paths.get_example(image), self._state.entries.get(image)
        if (
            entry
            and entry.file
            and entry.listed_name
            and self._state.get_format(entry) == self._format
        ):
            return entry if not example or entry.split != example.split else example
        return example

    def _can_rewrite(self, file: str) -> bool:
        if not (entries := self._state.entries_by_file.get(file)):
            return is_replaceable(self._root / file)
        if self._state.get_format(entries[0]) != self._format:
            return False
        if self._format == "label-studio":
            return all(entry.draft and entry.image for entry in entries)
        return all(self._can_copy(entry, file) for entry in entries)

    def _can_copy(self, entry: Entry, file: str) -> bool:
        """Return whether the writer can copy `entry` to `file` with all its shapes and fields."""
        if self._state.get_format(entry) != self._format or self._format == "label-studio":
            return False
        if self._format == "csv":
            return entry.file == file
        return self._format != "cvat" or not self._has_tracks(str(entry.file))

    def _make_image_record(self, image: str, draft: Draft) -> tuple[int | str, ImageDetections]:
        entry, example = self._state.entries.get(image), self._get_example(image)
        name, coco_id = get_listed_name(image, example), None
        if entry and entry.listed_name and self._format != "label-studio":
            name, coco_id = entry.listed_name, entry.coco_id
        split = example.split if example else None
        image_id = next(self._free_ids) if coco_id is None else coco_id
        return image_id, ImageDetections(name, draft.size, draft.detections, split)

    def _convert_entry(
        self, entry: Entry, draft: Draft | None
    ) -> tuple[int | str, ImageDetections]:
        """Return the objects of `entry` as boxes, with those of `draft` replacing its drafts."""
        match, image = self._state.get_match(entry), str(entry.image)
        size = try_read_image_size(self._root / image)
        annotation = convert_annotation(self._state.read_annotation(entry), size)
        draft_classes = set(match.version.classes if match else ())
        if draft is None:
            version = match.version if match else Version()
            detections = get_draft_boxes(version, annotation, draft_classes)
            draft = Draft(annotation.size or size or (0, 0), detections, version)
        labels = annotation.select(~get_class_mask(annotation.labels, draft_classes))
        label_boxes = Detections.of(labels.labels, [1] * len(labels.labels), labels.boxes)
        merged = Detections.concatenate([label_boxes, draft.detections])
        image_id, record = self._make_image_record(image, draft._replace(detections=merged))
        return image_id, record._replace(difficult=labels.difficult.tolist())


def is_redundant(state: DraftState, entry: Entry) -> bool:
    """Return whether removing `entry` from its file loses no edit and no current draft."""
    if not (match := state.get_match(entry)):
        return False
    if not entry.image:
        return match.version.labels is None
    current = state.get_entry(entry.image)
    if not current or get_entry_key(current) == get_entry_key(entry):
        return False
    if (
        entry.file in match.record.latest.files
        and match.status != Status.SUPERSEDED
        and not set(state.read_attributes(entry)) <= set(state.read_attributes(current))
    ):
        return False
    if match.status in (Status.SUPERSEDED, Status.LATEST):
        return True
    current_match = state.get_match(current)
    return current_match is not None and current_match.version.objects == match.version.objects


def remove_redundant_files(state: DraftState) -> None:
    """Delete the files of drafts whose images all have their annotation in other files."""
    for file, entries in state.entries_by_file.items():
        if is_drafts_file(file) and all(is_redundant(state, entry) for entry in entries):
            state.check_unchanged(file)
            (state.source.root / file).unlink(missing_ok=True)
