"""The digests and sizes of image files, which are cached until a file changes."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

from esslocal.boxes import Annotation
from esslocal.images.decoding import verify_image
from esslocal.images.value_range import Decoding
from esslocal.samples import Sample
from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest, get_stat_signature
from esslocal.utils.json_cache import load_or_compute
from esslocal.utils.progress import show_progress

_MAX_READER_THREADS = 4
_MAX_UNUSED_ENTRIES = 100_000
"""The entries of other splits and datasets that a shared cache file keeps."""


def compute_digests(paths: Sequence[Path], cache_directory: Path) -> dict[Path, str]:
    """Return the digest of each readable file of `paths`, caching them in `cache_directory`."""
    signatures = {}
    for path in paths:
        with suppress(OSError):
            signatures[path] = get_stat_signature(path)
    path_by_key = {signature: path for path, signature in signatures.items()}
    digests = _map_cached(compute_file_digest, path_by_key, cache_directory / ".esslocal.digests")
    return {path: digests[key] for path, key in signatures.items() if key in digests}


def load_samples(
    annotations: Sequence[Annotation],
    digests: Mapping[Path, str],
    decoding: Decoding,
    cache_directory: Path,
) -> list[Sample | str]:
    """Return each annotation's sample, without ground truth, or an error message if unreadable.

    `digests` is the result of `compute_digests`. Image sizes are cached in `cache_directory`.
    """

    def read_size(annotation: Annotation) -> tuple[int, int]:
        if annotation.image is None:
            raise InputError(f"{annotation.id}: has an annotation but no image file")
        return verify_image(annotation.image, annotation.size, decoding)

    keyed_annotations = [
        (f"{digests.get(annotation.image or Path())} {annotation.size} {decoding.exif}", annotation)
        for annotation in annotations
    ]
    readable = {
        key: annotation for key, annotation in keyed_annotations if annotation.image in digests
    }
    sizes = _map_cached(read_size, readable, cache_directory / ".esslocal.sizes")
    samples = list[Sample | str]()
    for key, annotation in keyed_annotations:
        try:
            # Failures are not cached, so reading again raises the error with its message.
            width, height = sizes.get(key) or read_size(annotation)
            path = annotation.image or Path()
            digest = digests.get(path) or compute_file_digest(path)
            samples.append(Sample(annotation.id, path, digest, (width, height), decoding=decoding))
        except InputError as error:
            samples.append(str(error))
    return samples


def _map_cached[Item, Value](
    function: Callable[[Item], Value], items: Mapping[str, Item], cache_path: Path
) -> dict[str, Value]:
    """Return `function(item)` by key, through a JSON cache, omitting the items for which it fails.

    The calls run in threads, since hashing and decoding release the GIL.
    """

    def try_compute(key: str) -> Value | None:
        with suppress(OSError, InputError):
            return function(items[key])
        return None

    def compute_missing(keys: list[str]) -> Iterator[Value | None]:
        with ThreadPool(min(os.cpu_count() or 1, _MAX_READER_THREADS)) as pool:
            yield from show_progress("read", pool.imap(try_compute, keys, chunksize=16), len(keys))

    return load_or_compute(cache_path, items, compute_missing, _MAX_UNUSED_ENTRIES)
