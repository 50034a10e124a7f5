"""A key-value cache in one JSON file, for results that take a pass over many files."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from esslocal.utils.files import write_bytes


def get_user_cache_path(dataset: Path) -> Path:
    """Return a per-user cache file for the directory `dataset`, for use with no work directory."""
    directory = platformdirs.user_cache_path("esslocal") / "datasets"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory / hashlib.sha256(os.fsencode(dataset.resolve())).hexdigest()[:24]


def load_or_compute[Value](
    path: Path | None,
    keys: Collection[str],
    compute: Callable[[list[str]], Iterable[Value | None]],
    max_unused: int = 0,
) -> dict[str, Value]:
    """Return the value of each key, from the cache file or else from `compute`.

    A cache file that is corrupt or cannot be written is not an error.

    Parameters
    ----------
    path
        The cache file, or None to compute every value.
    keys
        Distinct strings, each of which must change whenever its value may have.
    compute
        Takes the keys that are not cached, and yields a JSON-serializable value for each, in
        order. A None marks a failure, and that key is neither cached nor returned.
    max_unused
        The number of entries for other keys to keep in the file, most recent first.
    """
    cached: dict[str, Value] = {}
    with suppress(OSError, ValueError, TypeError):
        cached = dict(json.loads(path.read_bytes())) if path else {}
    missing_keys = [key for key in keys if key not in cached]
    computed = dict(zip(missing_keys, compute(missing_keys), strict=True)) if missing_keys else {}
    values = {
        key: value for key in keys if (value := cached.get(key, computed.get(key))) is not None
    }
    unused = [(key, value) for key, value in cached.items() if key not in values]
    retained = dict(unused[max(len(unused) - max_unused, 0) :]) | values
    if path and retained != cached:
        with suppress(OSError):
            write_bytes(path, json.dumps(retained).encode())
    return values
