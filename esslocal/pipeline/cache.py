"""The cache of per-image arrays and fitted arrays, which are computed if missing or corrupt.

It has a directory of shards for each computation and its settings, and needs no work directory.
"""

import logging
import sys
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from esslocal.detectors.interface import Journal
from esslocal.pipeline.shards import compute_key, find_records, write_shard
from esslocal.pipeline.workers import Workers
from esslocal.samples import Sample, Stored
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import CACHE_USERS_NAME, compute_file_digest, write_atomically
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Arrays

PerImageFunction = Callable[[Sequence[Sample]], Iterable[Arrays]]
FitFunction = Callable[[Journal], Arrays]

CHUNK_SIZE_RANGE = 16, 64
"""The minimum and maximum images per shard.

Small chunks balance the load on the workers, and lose little work if the process is killed.
"""
_TARGET_CHUNK_COUNT = 16
_LOCK_DIRECTORY = ".locks"


@dataclass
class Cache:
    """A directory of shards, and the workers that compute the missing ones."""

    directory: Path
    workers: Workers
    used_shards: set[str] = field(default_factory=set)
    """The shards of all records returned so far, as paths relative to `directory`."""

    def load_or_compute_per_image(
        self,
        title: str,
        samples: Sequence[Sample],
        compute: PerImageFunction,
        key: object,
        threaded: bool = False,
    ) -> list[Stored]:
        """Return a loader of each sample's arrays, as `Run.per_image` does.

        Every sample must have its `digest`. `compute` is called only for uncached samples.
        """
        directory = self.directory / f"images-{compute_key(title, key)}"
        record_keys = [
            compute_key(sample.digest, sample.size, sample.decoding, sample.mirrored)
            for sample in samples
        ]
        sample_by_key = dict(zip(record_keys, samples, strict=True))
        with self._lock_missing_keys(title, directory, sample_by_key) as missing_keys:
            missing = {record_key: sample_by_key[record_key] for record_key in missing_keys}
            self._compute_shards(title, directory, missing, compute, threaded)
        return self._get_loaders(directory, record_keys)

    def _compute_shards(
        self,
        title: str,
        directory: Path,
        missing: dict[str, Sample],
        compute: PerImageFunction,
        threaded: bool,
    ) -> None:
        min_size, max_size = CHUNK_SIZE_RANGE
        chunk_size = min(max(len(missing) // _TARGET_CHUNK_COUNT, min_size), max_size)
        chunks = [dict(items) for items in batched(missing.items(), chunk_size, strict=False)]
        if threaded:
            with self.workers.use_all_threads():
                records = (
                    record for chunk in chunks for record in _compute_records(chunk, compute)
                )
                tracked_records = show_progress(title, records, len(missing))
                for chunk in chunks:
                    write_shard(directory, (next(tracked_records) for _ in chunk))
                list(tracked_records)  # Exhausting the iterator closes the progress display.
        else:
            tasks = [partial(_compute_shard, directory, chunk, compute) for chunk in chunks]
            self.workers.run_tasks(title, tasks)

    def load_or_fit(
        self,
        title: str,
        fit_functions: Mapping[str, FitFunction],
        key: object,
        threaded: bool = False,
    ) -> list[Stored]:
        """Return a loader of each named fit's arrays, running only the uncached fits.

        `key` must contain every input of the fits, including a fingerprint of the data. With
        `threaded`, the fits run in this process with all threads, and otherwise in the workers.
        """
        directory = self.directory / f"fits-{compute_key(title, key)}"
        verbose = log.isEnabledFor(logging.INFO)
        with self._lock_missing_keys(title, directory, fit_functions) as missing_names:
            contexts = [
                _FitContext(directory / f"{compute_key(name)}.resume", name, verbose)
                for name in missing_names
            ]
            tasks = [
                partial(_run_fit, context, fit_functions[context.name]) for context in contexts
            ]
            if threaded:
                for task in tasks:
                    with self.workers.use_all_threads():
                        task()
            else:
                self.workers.run_tasks(title, tasks)
        return self._get_loaders(directory, list(fit_functions))

    @contextmanager
    def _lock_missing_keys(
        self, title: str, directory: Path, keys: Collection[str]
    ) -> Iterator[list[str]]:
        """Yield the `keys` that have no record in `directory`, which is locked if there are any.

        Concurrent runs that share the cache therefore compute each record once.
        """
        if len(find_records(directory, keys)) == len(keys):
            yield []
            return
        with wait_for_lock(self.directory, directory.name, title):
            cached = find_records(directory, keys)
            yield [key for key in keys if key not in cached]

    def _get_loaders(self, directory: Path, keys: list[str]) -> list[Stored]:
        """Return the record of each key, and add the records' shards to `used_shards`."""
        records = find_records(directory, keys)
        if records.keys() != set(keys):
            raise InputError(
                f"{directory}: newly computed arrays are missing; the workers must share this "
                "directory with the main process"
            )
        shard_paths = {record.shard_path for record in records.values()}
        self.used_shards |= {f"{directory.name}/{Path(path).name}" for path in shard_paths}
        return [records[key] for key in keys]


def wait_for_lock(cache_directory: Path, name: str, title: str) -> AbstractContextManager[object]:
    """Acquire the cache's lock `name` with no timeout, and return a context that releases it.

    `title` names the waiting task in the log.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(cache_directory / CACHE_USERS_NAME / _LOCK_DIRECTORY / name)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info("%s: waiting for another process that computes it in %s", title, cache_directory)
    return lock.acquire()


def _compute_shard(directory: Path, chunk: dict[str, Sample], compute: PerImageFunction) -> None:
    write_shard(directory, _compute_records(chunk, compute))


def _compute_records(
    chunk: dict[str, Sample], compute: PerImageFunction
) -> Iterator[tuple[str, Arrays]]:
    """Yield each sample's key and arrays, after verifying that its file is unchanged.

    The arrays of an image that was edited meanwhile would stay cached under its old digest.
    """
    for (key, sample), arrays in zip(chunk.items(), compute([*chunk.values()]), strict=True):
        if isinstance(sample.source, Path) and compute_file_digest(sample.source) != sample.digest:
            raise InputError(f"{sample.source}: changed during the run; run the command again")
        yield key, arrays


class _FitContext(NamedTuple):
    """The implementation of `interface.Journal`: progress messages and a checkpoint file."""

    checkpoint_path: Path
    name: str
    verbose: bool

    def say(self, message: str) -> None:
        if self.verbose:  # A worker's logger has no handler, so this prints directly.
            clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
            print(f"{clear_line}  {self.name}: {message}", file=sys.stderr, flush=True)

    def save(self, state: Arrays) -> None:
        with (
            write_atomically(self.checkpoint_path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, **state)  # type: ignore[arg-type]

    def restore(self) -> Arrays | None:
        with (
            suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            self.checkpoint_path.open("rb") as file,
            np.load(file) as state,
        ):
            return dict(state)
        return None


def _run_fit(context: _FitContext, fit: FitFunction) -> None:
    write_shard(context.checkpoint_path.parent, [(context.name, fit(context))])
    context.checkpoint_path.unlink(missing_ok=True)
