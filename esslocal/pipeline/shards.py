"""Shards: `.pack` files that hold the arrays of several images or fits, one record per key.

A shard consists of its records, a JSON index of them, the index's length and a CRC-32 checksum.
A record consists of the length of its JSON header, that header and its arrays. Shards are written
atomically.
"""

import functools
import hashlib
import math
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from esslocal.utils.files import get_stat_signature, make_temporary_path
from esslocal.utils.types import Arrays

_HEADER_LENGTH = struct.Struct("<Q")
_SHARD_FOOTER = struct.Struct("<QI")
"""The length of the index, and the checksum."""
_ALIGNMENT_BYTES = 64
_MMAP_THRESHOLD_BYTES = 2**18
"""Larger records are memory-mapped. For smaller ones, reading is faster and holds no file open."""
_CHECKSUM_BLOCK_BYTES = 2**20


def compute_key(*inputs: object) -> str:
    """Return a 24-digit hexadecimal digest of any values that msgspec can encode."""
    return hashlib.sha256(msgspec.json.encode(inputs, order="sorted")).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class Record:
    """The byte range of one key's arrays in a shard. Calling it loads them, read-only."""

    shard_path: str
    offset: int
    size: int

    def __call__(self) -> Arrays:
        with Path(self.shard_path).open("rb") as file:
            if self.size <= _MMAP_THRESHOLD_BYTES:
                file.seek(self.offset)
                return _decode_record(file.read(self.size), 0)
            padding = self.offset % mmap.ALLOCATIONGRANULARITY
            length, offset = padding + self.size, self.offset - padding
            buffer = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return _decode_record(buffer, padding)


def memory_map_records(loaders: Iterable[Callable[[], Arrays]]) -> list[Callable[[], Arrays]]:
    """Return equivalent loaders that share one memory map per shard, for repeated reads.

    Each map holds a file descriptor. Once half of the process's limit is in use, the records of
    further shards are still read on demand.
    """
    max_map_count = os.sysconf("SC_OPEN_MAX") // 2 if hasattr(os, "sysconf") else math.inf
    buffers, mapped_loaders = dict[str, mmap.mmap](), []
    for loader in loaders:
        if isinstance(loader, Record):
            path = loader.shard_path
            if path not in buffers and len(buffers) < max_map_count:
                with Path(path).open("rb") as file:
                    buffers[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if path in buffers:
                loader = _decode_record(buffers[path], loader.offset).copy
        mapped_loaders.append(loader)
    return mapped_loaders


def _decode_record(buffer: bytes | mmap.mmap, offset: int) -> Arrays:
    """Return the arrays of the record at `offset`, as views of `buffer`."""
    header_offset, arrays = offset + _HEADER_LENGTH.size, {}
    offset = header_offset + _HEADER_LENGTH.unpack_from(buffer, offset)[0]
    for name, dtype, shape in msgspec.json.decode(buffer[header_offset:offset]):
        offset += -offset % _ALIGNMENT_BYTES
        arrays[name] = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return arrays


def _encode_record(arrays: Arrays) -> Iterator[bytes]:
    """Yield the header, then the bytes of each array. The caller aligns each block."""
    header = msgspec.json.encode(
        [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    )
    yield _HEADER_LENGTH.pack(len(header)) + header
    yield from (array.tobytes() for array in arrays.values())


def write_shard(directory: Path, records: Iterable[tuple[str, Arrays]]) -> None:
    """Stream (key, arrays) pairs into a new shard in `directory`, named by its content."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path, index, checksum = make_temporary_path(directory / "pack"), {}, 0
    try:
        with temporary_path.open("wb") as file:
            for key, arrays in records:
                offset = file.tell()
                for block in _encode_record(arrays):
                    file.write(padded := block + bytes(-len(block) % _ALIGNMENT_BYTES))
                    checksum = zlib.crc32(padded, checksum)
                index[key] = offset, file.tell() - offset
            index_json = msgspec.json.encode(index)
            footer = _SHARD_FOOTER.pack(len(index_json), zlib.crc32(index_json, checksum))
            file.write(index_json + footer)
        temporary_path.replace(directory / f"{compute_key(index, checksum)}.pack")
    finally:
        temporary_path.unlink(missing_ok=True)


def find_records(directory: Path, keys: Iterable[str]) -> dict[str, Record]:
    """Return the record of each of `keys` that an intact shard in `directory` contains."""
    missing_keys, records = set(keys), dict[str, Record]()
    for path in sorted(directory.glob("*.pack")):
        with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            file.seek(-_SHARD_FOOTER.size, os.SEEK_END)
            index_length = _SHARD_FOOTER.unpack(file.read())[0]
            file.seek(-_SHARD_FOOTER.size - index_length, os.SEEK_END)
            index = msgspec.json.decode(file.read(index_length), type=dict[str, tuple[int, int]])
            if (present_keys := missing_keys & index.keys()) and verify_checksum(path):
                records |= {key: Record(str(path), *index[key]) for key in present_keys}
                missing_keys -= present_keys
    return records


def verify_checksum(path: Path) -> bool:
    """Return whether the shard at `path` exists and matches its checksum."""
    with suppress(OSError, struct.error):
        return _verify_checksum_cached(path, get_stat_signature(path))
    return False


@functools.lru_cache(maxsize=2**16)
def _verify_checksum_cached(path: Path, stat_signature: str) -> bool:
    """Verify a shard once per `stat_signature`, which serves only as part of the cache key."""
    checksum, remaining = 0, path.stat().st_size - _SHARD_FOOTER.size
    with path.open("rb") as file:
        while remaining > 0 and (block := file.read(min(remaining, _CHECKSUM_BLOCK_BYTES))):
            checksum, remaining = zlib.crc32(block, checksum), remaining - len(block)
        return bool(_SHARD_FOOTER.unpack(file.read())[1] == checksum)
