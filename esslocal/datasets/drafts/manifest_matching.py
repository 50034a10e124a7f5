"""Distinguishes drafts from labels by comparing annotations with the draft manifest."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation
from esslocal.datasets.drafts.attributes import Attribute, read_attributes, select_attributes
from esslocal.datasets.drafts.image_index import ImageIndex
from esslocal.datasets.drafts.legacy_manifest import LegacyManifest
from esslocal.datasets.drafts.manifest import DraftManifest, Record, RoundedObject, Version
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.images.decoding import try_read_image_size
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

_DRAFTS_FILE = re.compile(r"\.drafts(-\d+)?\.\w+$")


class Status(IntEnum):
    """How an annotation relates to its image's record. Of two annotations, the higher counts."""

    UNRELATED = 0
    """Empty, in a file that is not known to derive from the draft."""
    SUPERSEDED = 1
    LATEST = 2
    EDITED = 3


class Match(NamedTuple):
    """One annotation, divided into the person's and the model's objects."""

    entry: Entry
    record: Record
    status: Status
    version: Version
    is_divergent: bool = False
    """Whether it edits a superseded version, and so lacks a person's work on the latest one."""

    @property
    def reviewed(self) -> list[str] | None:
        """`record.reviewed`, with the classes that this annotation shows to be reviewed."""
        latest = self.record.latest
        if self.version.labels is None or (
            latest.labels is not None and self.version.classes == latest.classes
        ):
            return self.record.reviewed
        reviewed = set(latest.classes) - set(self.version.classes)
        return sorted(reviewed.union(self.record.reviewed or ()))


def is_drafts_file(file: str) -> bool:
    """Return whether `file` is named like the files in which drafts of many images are written."""
    return bool(_DRAFTS_FILE.search(file))


def round_objects(
    labels: Iterable[str], boxes: Array, difficult: Iterable[bool]
) -> list[RoundedObject]:
    """Return objects in a form that saving them again, in any format, does not change."""
    rows = zip(labels, np.rint(boxes).astype(int).tolist(), difficult, strict=True)
    return [
        (casefold_label(label), x1, y1, x2, y2, bool(flag))
        for label, (x1, y1, x2, y2), flag in rows
    ]


def round_annotation(annotation: Annotation) -> list[RoundedObject]:
    """Return `round_objects` of the objects of `annotation`, sorted."""
    return sorted(round_objects(annotation.labels, annotation.boxes, annotation.difficult))


def convert_annotation(raw: RawAnnotation, size: Size | None) -> Annotation:
    """Return the objects of `raw` in pixels, for an image of `size`."""
    return (raw.to_pixels(size) if raw.normalized else raw).to_annotation("", None, "")


def mark_drafts(source: Source) -> Source:
    """Set the draft flags of `source.entries`, and remove annotations that others supersede."""
    manifest = DraftManifest(source.root, source.files)
    matches = DraftMatcher(manifest, source.files).match_sources([source])
    if not (matches or any(map(is_drafts_file, source.files))):
        return source
    matches_by_image = defaultdict(list)
    for match in matches.values():
        if match.status != Status.UNRELATED:
            matches_by_image[match.entry.image or match.entry.path_stem].append(match)
    selected = {
        get_entry_key(match.entry): match
        for candidates in matches_by_image.values()
        for match in _select_best(candidates)
    }
    entries, skipped_files = [], {}
    other_files = set(source.files).difference(entry.file for entry in source.entries)
    for entry in source.entries:
        key = get_entry_key(entry)
        if key not in matches and entry.file and not entry.draft and is_drafts_file(entry.file):
            entries.append(entry._replace(reviewed=True))  # Format 1 kept no record of a review.
            continue
        if key not in matches or matches[key].status == Status.UNRELATED:
            entries.append(entry)
            continue
        skipped_files[str(entry.file)] = "since another file labels the same images"
        if key not in selected:
            continue
        match = selected[key]
        is_draft = match.version.labels is None
        is_elsewhere = other_files.intersection(match.record.latest.files)
        if is_draft and is_elsewhere and entry.file not in match.record.latest.files:
            entries.append(entry._replace(file=None, draft=False))  # Another format has it.
        else:
            classes = frozenset(() if is_draft else match.version.classes)
            reviewed = None if is_draft else match.reviewed
            entries.append(
                entry._replace(
                    draft=is_draft,
                    draft_classes=classes,
                    reviewed=reviewed is not None,
                    reviewed_classes=frozenset(reviewed or ()),
                )
            )
    for entry in entries:
        skipped_files.pop(str(entry.file), None)
    return replace(source, entries=entries, skipped_files=source.skipped_files | skipped_files)


EntryKey = tuple[str | None, str, str | None]


def get_entry_key(entry: Entry) -> EntryKey:
    """Return what identifies an annotation, whatever its flags."""
    return entry.file, entry.image or entry.path_stem, entry.split


def _select_best(candidates: list[Match]) -> list[Match]:
    """Return the annotations of one image that count, without repeats within a split."""

    def get_priority(match: Match) -> tuple[bool, Status, bool, bool]:
        has_labels, has_split = match.version.labels is not None, bool(match.entry.split)
        return has_labels, match.status, has_split, not is_drafts_file(str(match.entry.file))

    candidates = sorted(candidates, key=get_priority, reverse=True)
    best: dict[object, Match] = {}
    for match in candidates:
        is_conflicting = candidates[0].is_divergent and get_priority(match)[:2] == (
            True,
            Status.LATEST,
        )
        if is_conflicting or get_priority(match)[:2] == get_priority(candidates[0])[:2]:
            # Edits that differ must all remain, so that the conflict is reported.
            edit = tuple(match.version.objects) if match.status == Status.EDITED else None
            best.setdefault((match.entry.split, edit), match)
    return [*best.values()]


class DraftMatcher:
    """Matches the annotations among a dataset's `files` with the records of `manifest`."""

    def __init__(self, manifest: DraftManifest, files: list[str]) -> None:
        self._manifest, self._root = manifest, manifest.root
        self.index = ImageIndex(manifest, files)
        self.legacy = LegacyManifest(manifest.root, files)
        self.unreadable_files: set[str] = set()
        self._newest_draft_ns: dict[str | None, int] = {}
        self._outdated_files: set[str | None] = set()
        self._attributes_by_file: dict[str, dict[str, list[Attribute]]] = {}

    def match_sources(self, sources: Sequence[Source]) -> dict[EntryKey, Match]:
        """Match each annotation of `sources` whose image has a record, or that is a draft."""
        if not (self._manifest.records or self.legacy.files):
            return {}
        annotations = {}
        for source in sources:
            for entry in source.entries:
                if entry.file and get_entry_key(entry) not in annotations:
                    try:
                        if result := self._read_annotation(source, entry):
                            annotations[get_entry_key(entry)] = source, entry, *result
                    except InputError, OSError:  # Reading the split reports it.
                        self.unreadable_files.add(entry.file)
        for _, entry, record, _, objects in annotations.values():
            self._collect_evidence(entry, record, objects)
        return {
            key: self._classify_annotation(*annotation) for key, annotation in annotations.items()
        }

    def match_entry(self, source: Source, entry: Entry) -> Match | None:
        """Match one annotation as it is now. Returns None if its image has no record."""
        result = self._read_annotation(source, entry)
        return self._classify_annotation(source, entry, *result) if result else None

    def read_draft_attributes(
        self, source: Source, entry: Entry, version: Version
    ) -> list[Attribute]:
        """Return the non-default attributes that `entry` gives to the drafted part of `version`."""
        if version.labels is not None and not version.draft:
            return []
        classes = None if version.labels is None else version.classes
        return select_attributes(self.read_attributes(source, entry), classes)

    def read_attributes(self, source: Source, entry: Entry) -> list[Attribute]:
        """Return the non-default attributes of `entry`. A multi-image file is parsed only once."""
        file = str(entry.file)
        if not (entry.listed_name and file in self._attributes_by_file):
            self._attributes_by_file[file] = read_attributes(self._root / file, source.format)
        return self._attributes_by_file[file].get(entry.listed_name.strip(), [])

    def _read_annotation(
        self, source: Source, entry: Entry
    ) -> tuple[Record, RawAnnotation, list[RoundedObject]] | None:
        records = self.index.find_records(entry)
        if not (records or (self.legacy.files and entry.image)):
            return None
        raw = source.read(entry)
        if not records and not (entry.draft or self.legacy.is_draft(entry, raw)):
            return None
        size = records[0].size if records else try_read_image_size(self._root / str(entry.image))
        objects = round_annotation(convert_annotation(raw, size))
        if not records:
            classes = sorted({item[0] for item in objects})
            latest = Version(draft=objects, classes=classes, files=[str(entry.file)])
            return self.index.create_record(str(entry.image), size, latest), raw, objects

        def get_priority(record: Record) -> tuple[bool, bool, int]:
            """A renamed image has its old record; a copy is a draft if any original is one."""
            is_missing = not (self._root / record.image).exists()
            tie_break = record.recorded_ns if is_missing else record.latest.labels is None
            return record.latest.objects == objects, is_missing, tie_break

        record = max(records, key=get_priority) if len(records) > 1 else records[0]
        if raw.one_based and entry.file not in record.latest.files:
            # CVAT and Label Studio export VOC XML with 0-based corners.
            shifted = [(item[0], item[1] + 1, item[2] + 1, *item[3:]) for item in objects]
            if any(shifted == version.objects for version in (record.latest, *record.superseded)):
                objects = shifted
        return record, raw, objects

    def _collect_evidence(self, entry: Entry, record: Record, objects: list[RoundedObject]) -> None:
        """Record which round of drafts the file of `entry` derives from."""
        latest = record.latest
        earlier_objects = (item for version in record.superseded for item in version.objects)
        new_objects = set(latest.draft).difference(earlier_objects)
        if (latest.draft and objects == latest.objects) or new_objects.intersection(objects):
            known_ns = self._newest_draft_ns.get(entry.file, 0)
            self._newest_draft_ns[entry.file] = max(known_ns, latest.created_ns)
        elif not _is_subset(objects, latest.objects) and any(
            version.draft and objects == version.objects for version in record.superseded
        ):
            self._outdated_files.add(entry.file)

    def _has_received_latest(self, file: str, record: Record) -> bool:
        if file in record.latest.files:
            return True
        newest_ns = self._newest_draft_ns.get(file, -1)
        return bool(record.latest.classes) and newest_ns >= record.drafted_ns

    def _is_stale_copy(self, file: str, record: Record, version: Version) -> bool:
        """Return whether the superseded `version` in `file` is a stale copy, rather than an edit.

        A person recreates an earlier version by deleting the boxes that a later one added.
        """
        if record.is_writing and version is record.superseded[-1]:
            return True
        if file in record.latest.files:
            return False
        if not _is_subset(version.objects, record.latest.objects):
            return True
        if self._has_received_latest(file, record):
            return False
        if file in self._outdated_files:
            return True
        # A new file is the latest version's file under another name, if only that one is missing.
        is_renamed = (
            file not in version.files
            and not any(map(self._is_present, record.latest.files))
            and all(map(self._is_present, version.files))
        )
        return bool(version.files) and not is_renamed

    def _is_present(self, file: str) -> bool:
        return (self._root / file).exists()

    def _classify_annotation(
        self,
        source: Source,
        entry: Entry,
        record: Record,
        raw: RawAnnotation,
        objects: list[RoundedObject],
    ) -> Match:
        file, latest = str(entry.file), record.latest
        as_draft = Version(draft=objects, classes=sorted({item[0] for item in objects}))
        if source.format == "label-studio":  # It records whether a person has submitted a task.
            status = Status.LATEST if objects == latest.objects else Status.SUPERSEDED
            if entry.draft:
                is_latest = status == Status.LATEST and latest.labels is None
                return Match(entry, record, status, latest if is_latest else as_draft)
            if objects == latest.labels:
                return Match(entry, record, Status.LATEST, Version(objects, classes=latest.classes))
            return Match(entry, record, Status.EDITED, Version(objects))

        def has_edited_attributes(version: Version) -> bool:
            return any(item.is_edit for item in self.read_draft_attributes(source, entry, version))

        earlier = [old for old in record.superseded if self._is_stale_copy(file, record, old)]
        for version in (latest, *reversed(earlier)):
            if objects != version.objects or (raw.skipped_shapes and version.labels is None):
                continue
            if has_edited_attributes(version):
                break
            if version.labels is not None and self._is_copy(file, record):
                return Match(entry, record, Status.SUPERSEDED, as_draft)
            if version is latest:
                return Match(entry, record, Status.LATEST, latest)
            classes = sorted({*version.classes, *latest.classes})
            superseded = Version(version.labels, version.draft, version.scores, classes)
            return Match(entry, record, Status.SUPERSEDED, superseded)

        draft = [item for item in objects if item[0] in latest.classes]
        is_divergent = self._is_divergent(file, record, objects)
        if latest.labels is not None and any(
            draft == [item for item in old.draft if item[0] in latest.classes]
            and not has_edited_attributes(Version([], draft, classes=latest.classes))
            for old in (latest, *earlier)
        ):
            labels = [item for item in objects if item[0] not in latest.classes]
            version = Version(labels, draft, classes=latest.classes)
            return Match(entry, record, Status.EDITED, version, is_divergent)
        is_related = objects or raw.skipped_shapes or self._has_received_latest(file, record)
        status = Status.EDITED if is_related or latest.labels else Status.UNRELATED
        return Match(entry, record, status, Version(objects), is_divergent)

    def _is_divergent(self, file: str, record: Record, objects: list[RoundedObject]) -> bool:
        if self._newest_draft_ns.get(file, -1) >= record.drafted_ns:
            return False
        labels = set(record.latest.labels or ())
        additions = (labels - set(old.objects) for old in record.superseded if file in old.files)
        return any(added and added.isdisjoint(objects) for added in additions)

    def _is_copy(self, file: str, record: Record) -> bool:
        """Return whether `file` only repeats, for importing, labels that another file holds."""
        originals = record.latest.files
        return (
            is_drafts_file(file) and file not in originals and any(map(self._is_present, originals))
        )


def _is_subset(first: list[RoundedObject], second: list[RoundedObject]) -> bool:
    """Return whether deleting and renaming objects of `second` can give `first`."""
    return {item[1:5] for item in first} <= {item[1:5] for item in second}
