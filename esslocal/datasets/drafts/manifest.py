"""The draft manifest: which boxes a model wrote for which image content.

Each directory with drafts has a JSON Lines file with a header and a record per image. Writers
append to it under the directory's lock, and an image's newest record counts. The file's name is
unique to the directory, so that copying several directories into one loses no manifest.
"""

import hashlib
import json
import os
import posixpath
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from pathlib import Path

import msgspec
from msgspec.structs import replace

from esslocal.utils.errors import InputError
from esslocal.utils.files import remove_partial_files, write_bytes
from esslocal.utils.paths import get_basename, get_directory
from esslocal.utils.types import Size

MANIFEST_PATTERN = "esslocal-drafts-*.jsonl"
_FORMAT_VERSION = 2
_HEADER_DESCRIPTION = (
    "Lists a model's drafts. Keep it with the label files, or they count as labels."
)

RoundedObject = tuple[str, int, int, int, int, bool]
"""A case-folded class, a box in whole pixels, and the difficult flag."""


class Version(msgspec.Struct, frozen=True, omit_defaults=True):
    """One state of an image's annotation."""

    labels: list[RoundedObject] | None = None
    """The person's objects, sorted; None if the whole image is a draft."""
    draft: list[RoundedObject] = []
    """The model's objects, sorted."""
    scores: list[float] = []
    """The score of each of `draft`, where known."""
    classes: list[str] = []
    """The case-folded classes that were drafted, with or without a box."""
    files: list[str] = []
    """The annotation files that held this version when it was recorded."""
    created_ns: int = 0
    """The start time of the command that first drafted these boxes."""

    @property
    def objects(self) -> list[RoundedObject]:
        """The person's and the model's objects, sorted."""
        return sorted([*(self.labels or ()), *self.draft])


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """An image's identity, and the versions of its annotation."""

    image: str
    digest: str
    byte_count: int
    modified_ns: int
    """With `byte_count`, avoids hashing an image that has not changed."""
    size: Size | None
    latest: Version
    superseded: list[Version] = []
    """Earlier versions, oldest first, which an export may still hold."""
    reviewed: list[str] | None = None
    """The drafted classes that a person has corrected or accepted; None before any review."""
    drafted_ns: int = 0
    """The start time of the command that last changed the draft."""
    recorded_ns: int = 0
    is_writing: bool = False
    """Whether the annotation file may still hold the last of `superseded`."""


class DraftManifest:
    """The manifests among a dataset's `files`. All paths in memory are relative to `root`."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root = root
        self.records: dict[str, Record] = {}
        self._directory_by_image: dict[str, str] = {}
        self._images_by_directory: dict[str, set[str]] = defaultdict(set)
        self._read_positions: dict[str, tuple[bytes, int]] = {}
        self._locked: set[str] = set()
        self.read_files(files)

    def read_files(self, files: Iterable[str]) -> None:
        """Read the new records of the manifests among `files`."""
        for file in files:
            if file.endswith(".jsonl") and fnmatch(get_basename(file), MANIFEST_PATTERN):
                self._read_new_records(file)

    @contextmanager
    def lock_directories(self, directories: Iterable[str]) -> Iterator[None]:
        """Lock `directories`, and read the records that other processes have added there."""
        from filelock import FileLock

        with ExitStack() as stack:
            for directory in sorted(set(directories) - self._locked):
                (self.root / directory).mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.root / directory / ".esslocal-drafts.lock"))
                self._locked.add(directory)
                stack.callback(self._locked.remove, directory)
                self._read_new_records(self._get_file(directory))
            yield

    def append_records(self, directory: str, records: Iterable[Record]) -> None:
        """Add `records` to the manifest of `directory`."""
        with self.lock_directories([directory]):
            file = self._get_file(directory)
            if not (self.root / file).exists():
                self._rewrite_file(directory, [])
            header, offset = self._read_positions[file]
            with (self.root / file).open("r+b") as stream:
                stream.truncate(offset)  # Removes a line that a killed process left incomplete.
                stream.seek(offset)
                for record in records:
                    previous = self.records.get(record.image, record)
                    now = max(time.time_ns(), previous.recorded_ns + 1)
                    self._add_record(directory, timestamped := replace(record, recorded_ns=now))
                    stream.write(_encode_record(directory, timestamped))
                self._read_positions[file] = header, stream.tell()

    def compact_files(self) -> None:
        """Leave one manifest in each directory, with one record for each image.

        The record of a missing image is removed if its content is recorded under another name.
        """
        live_digests = {
            record.digest for image, record in self.records.items() if (self.root / image).exists()
        }
        for directory in {get_directory(file) for file in self._read_positions}:
            with self.lock_directories([directory]):
                records = [
                    self.records[image]
                    for image in sorted(self._images_by_directory[directory])
                    if self._directory_by_image[image] == directory
                    and (
                        (self.root / image).exists()
                        or self.records[image].digest not in live_digests
                    )
                ]
                self._rewrite_file(directory, records)
                remove_partial_files(self.root / directory)
                for path in (self.root / directory).glob(MANIFEST_PATTERN):
                    file = posixpath.join(directory, path.name)
                    if file in self._read_positions and file != self._get_file(directory):
                        path.unlink()

    def _get_file(self, directory: str) -> str:
        digest = hashlib.sha256(os.fsencode((self.root / directory).resolve())).hexdigest()
        return posixpath.join(directory, MANIFEST_PATTERN.replace("*", digest[:8]))

    def _add_record(self, directory: str, record: Record) -> None:
        if record.recorded_ns >= self.records.get(record.image, record).recorded_ns:
            self.records[record.image] = record
            self._directory_by_image[record.image] = directory
            self._images_by_directory[directory].add(record.image)

    def _rewrite_file(self, directory: str, records: list[Record]) -> None:
        """Replace the file. Its new id tells other processes to read it from the start."""
        fields = {
            "format": _FORMAT_VERSION,
            "description": _HEADER_DESCRIPTION,
            "id": uuid.uuid4().hex,
        }
        header, file = json.dumps(fields).encode() + b"\n", self._get_file(directory)
        path, body = (
            self.root / file,
            b"".join(_encode_record(directory, record) for record in records),
        )
        if not path.exists() or path.read_bytes().partition(b"\n")[2] != body:
            write_bytes(path, header + body)
            self._read_positions[file] = header, len(header + body)

    def _read_new_records(self, file: str) -> None:
        path, directory = self.root / file, get_directory(file)
        try:
            with path.open("rb") as stream:
                header = stream.readline()
                if json.loads(header)["format"] != _FORMAT_VERSION:
                    raise InputError(f"{path}: written by a newer esslocal; upgrade esslocal")
                known_header, offset = self._read_positions.get(file, (b"", 0))
                offset = stream.seek(offset if header == known_header else len(header))
                for line in stream:
                    if (record := _decode_record(directory, line)) is None:
                        break
                    self._add_record(directory, record)
                    offset += len(line)
        except FileNotFoundError:
            return
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
            raise InputError(
                f"{path}: the draft manifest is damaged ({error}); restore it, or delete it "
                "together with the drafts that nobody has checked"
            ) from None
        self._read_positions[file] = header, offset


def _map_paths(record: Record, convert: Callable[[str], str]) -> Record:
    latest, *superseded = (
        replace(version, files=[*map(convert, version.files)])
        for version in (record.latest, *record.superseded)
    )
    return replace(record, image=convert(record.image), latest=latest, superseded=superseded)


def _encode_record(directory: str, record: Record) -> bytes:
    """Return a line whose paths are relative to `directory`, so that it can move with it."""
    if directory:
        record = _map_paths(record, lambda path: posixpath.relpath(path, directory))
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode() + b"\n"


def _decode_record(directory: str, line: bytes) -> Record | None:
    """Return the record on `line`, or None for a last line that is incomplete."""
    if not line.endswith(b"\n"):
        return None
    record = msgspec.convert(json.loads(line), Record)
    return _map_paths(record, lambda path: posixpath.normpath(posixpath.join(directory, path)))
