"""The registry of a cache's work directories and collections, and deletion of unused shards."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.workdir import WorkDir, lock_work_directory
from esslocal.utils.errors import InputError
from esslocal.utils.files import CACHE_USERS_NAME, PARTIAL_SUFFIX, write_bytes

_ENTRY_KINDS = "images|fits|descriptors|codebook|encoded|weights|detections"
"""Only work directory format 1 wrote the kinds after `fits`."""
_CACHE_ENTRY_PATTERN = re.compile(
    rf"({_ENTRY_KINDS})-[0-9a-f]{{24}}(\.resume)?|\.[0-9a-f]{{32}}\{PARTIAL_SUFFIX}"
)
"""The top-level names that esslocal creates in a cache. No other entry is ever deleted."""
_COLLECTIONS_DIRECTORY = ".collections"
_COLLECTION_PATHS_FILE = "places.json"
_SHARD_LIST_SUFFIX = ".packs"


def register_work_directory(work: WorkDir) -> None:
    """Record in the cache of `work` that this work directory uses it."""
    path = str(work.path.resolve()).encode(errors="surrogateescape")
    write_bytes(work.cache / CACHE_USERS_NAME / compute_key(path), path)


def register_collection(cache_directory: Path, paths: Sequence[Path]) -> Path:
    """Record in the cache that `find` indexes `paths`, and return their metadata directory."""
    paths_json = json.dumps(sorted(str(path.resolve()) for path in paths))
    directory = (
        cache_directory / CACHE_USERS_NAME / _COLLECTIONS_DIRECTORY / compute_key(paths_json)
    )
    if not (directory / _COLLECTION_PATHS_FILE).exists():
        write_bytes(directory / _COLLECTION_PATHS_FILE, paths_json.encode())
    return directory


def retain_collection_shards(metadata_directory: Path, shards: Iterable[str]) -> None:
    """Protect `shards`, which are relative to the cache, from pruning while the collection exists.

    They replace the collection's previously retained shards in the same cache subdirectory.
    """
    for subdirectory, group in groupby(sorted(shards), lambda shard: shard.partition("/")[0]):
        path = metadata_directory / f"{subdirectory}{_SHARD_LIST_SUFFIX}"
        write_bytes(path, "\n".join(group).encode())


def _iter_collection_shards(cache_directory: Path) -> Iterator[str]:
    """Yield the retained shards of each collection of which a path still exists."""
    collections_directory = cache_directory / CACHE_USERS_NAME / _COLLECTIONS_DIRECTORY
    for paths_file in collections_directory.glob(f"*/{_COLLECTION_PATHS_FILE}"):
        if any(Path(path).exists() for path in json.loads(paths_file.read_bytes())):
            for shard_list in paths_file.parent.glob(f"*{_SHARD_LIST_SUFFIX}"):
                yield from shard_list.read_text().split()


def prune_cache(directory: Path, dry_run: bool = False) -> tuple[int, int]:
    """Delete the cache files that no work directory or collection uses.

    `directory` is a cache, or a work directory whose cache is pruned. Returns the number of those
    files and their total size in bytes. With `dry_run`, nothing is deleted.
    """
    cache_directory = work.cache if (work := WorkDir(directory)).exists else directory
    if not (cache_directory / CACHE_USERS_NAME).is_dir():
        raise InputError(
            f"{cache_directory}: not an esslocal cache; give a work directory or the directory "
            "of --cache"
        )
    candidates = {cache_directory.resolve().parent} | {
        Path(registration.read_bytes().decode(errors="surrogateescape"))
        for registration in (cache_directory / CACHE_USERS_NAME).glob("[!.]*")
    }
    work_paths = {path.resolve() for path in candidates if WorkDir(path).exists}
    with ExitStack() as stack:
        users = [stack.enter_context(lock_work_directory(path)) for path in sorted(work_paths)]
        used_shards = {
            shard
            for user in users
            for record in user.state.stages.values()
            for shard in record.shards
        } | set(_iter_collection_shards(cache_directory))
        entries = [
            path for path in cache_directory.iterdir() if _CACHE_ENTRY_PATTERN.fullmatch(path.name)
        ]
        unused_files = [
            path
            for entry in entries
            for path in (entry, *entry.glob("*"))
            if path.is_file() and path.relative_to(cache_directory).as_posix() not in used_shards
        ]
        byte_count = sum(path.stat().st_size for path in unused_files)
        if not dry_run:
            for path in unused_files:
                path.unlink()
            for entry in entries:
                with suppress(OSError):  # The entry is not empty, or was a file.
                    entry.rmdir()
    return len(unused_files), byte_count
