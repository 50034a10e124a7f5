"""Finds an image's records in the draft manifest by its content, hashing as few as possible."""

from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property

from esslocal.datasets.drafts.manifest import DraftManifest, Record, Version
from esslocal.formats.annotations.image_matching import Entry, filter_images
from esslocal.utils.files import compute_file_digest
from esslocal.utils.paths import get_basename, strip_suffix
from esslocal.utils.types import Size


class ImageIndex:
    """The images among a dataset's `files`, and the records of `manifest`, by content."""

    def __init__(self, manifest: DraftManifest, files: list[str]) -> None:
        self._manifest, self._root, self._files = manifest, manifest.root, files
        self._byte_counts = {record.byte_count for record in manifest.records.values()}
        self._hash_image = cache(lambda image: compute_file_digest(self._root / image))
        self._images_by_digest: dict[int, dict[str, list[str]]] = {}

    def create_record(self, image: str, size: Size | None, latest: Version) -> Record:
        """Return a record of `image` as it is now, with no history."""
        status = (self._root / image).stat()
        digest = self._hash_image(image)
        return Record(image, digest, status.st_size, status.st_mtime_ns, size, latest)

    def find_duplicates(self, image: str) -> list[str]:
        """Return the other images with the same bytes as `image`."""
        byte_count = (self._root / image).stat().st_size
        if len(self._images_by_byte_count.get(byte_count, ())) < 2:
            return []
        images = self._group_by_digest(byte_count).get(self._hash_image(image), [])
        return [other_image for other_image in images if other_image != image]

    def find_records(self, entry: Entry) -> list[Record]:
        """Return the records of the image's content or, if it was re-encoded, of its path."""
        if not entry.image:
            return self._records_by_stem.get(get_basename(entry.path_stem), [])
        status, path_record = (
            (self._root / entry.image).stat(),
            self._manifest.records.get(entry.image),
        )
        if path_record and (path_record.byte_count, path_record.modified_ns) == (
            status.st_size,
            status.st_mtime_ns,
        ):
            return [path_record]
        if status.st_size in self._byte_counts:
            digest = self._hash_image(entry.image)
            if path_record and path_record.digest == digest:
                return [path_record]
            if records := self._records_by_digest.get(digest):
                unclaimed = [item for item in records if not self._is_claimed(item, entry.image)]
                return unclaimed or records
        if path_record is None:
            return []
        new_names = self._group_by_digest(path_record.byte_count).get(path_record.digest, ())
        was_renamed = any(
            name != entry.image and self._manifest.records.get(name, path_record) is path_record
            for name in new_names
        )
        return [] if was_renamed else [path_record]

    def _is_claimed(self, record: Record, image: str) -> bool:
        """Return whether the image of `record` was renamed to a duplicate other than `image`.

        Renaming a file preserves its modification time, and copying it does not.
        """
        if (self._root / record.image).exists():
            return False
        new_names = [
            name
            for name in self._group_by_digest(record.byte_count).get(record.digest, ())
            if (self._root / name).stat().st_mtime_ns == record.modified_ns
        ]
        return bool(new_names) and image not in new_names

    @cached_property
    def _records_by_digest(self) -> dict[str, list[Record]]:
        records = defaultdict(list)
        for record in self._manifest.records.values():
            records[record.digest].append(record)
        return records

    @cached_property
    def _records_by_stem(self) -> dict[str, list[Record]]:
        records = defaultdict(list)
        for image, record in self._manifest.records.items():
            records[get_basename(strip_suffix(image))].append(record)
        return records

    @cached_property
    def _images_by_byte_count(self) -> dict[int, list[str]]:
        images = defaultdict(list)
        for image in filter_images(self._files):
            with suppress(OSError):
                images[(self._root / image).stat().st_size].append(image)
        return images

    def _group_by_digest(self, byte_count: int) -> dict[str, list[str]]:
        if byte_count not in self._images_by_digest:
            groups = self._images_by_digest[byte_count] = defaultdict(list)
            for image in self._images_by_byte_count.get(byte_count, ()):
                with suppress(OSError):
                    groups[self._hash_image(image)].append(image)
        return self._images_by_digest[byte_count]
