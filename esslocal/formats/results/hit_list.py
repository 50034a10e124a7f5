"""The numbered hits of a contact sheet, which are stored in a hidden JSON file beside it."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from esslocal.boxes import Detection
from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest, write_bytes
from esslocal.utils.relative_paths import make_relative_path


class _Hit(msgspec.Struct):
    image: str
    """The path relative to the sheet's directory, percent-encoded as it need not be UTF-8."""
    label: str
    score: float
    box: tuple[float, float, float, float]


class _HitList(msgspec.Struct):
    sheet_digest: str
    hits: dict[int, _Hit]


def write_hit_list(sheet_path: Path, hits: Mapping[int, Detection]) -> None:
    """Store `hits`, by number, for the contact sheet that has been written to `sheet_path`."""
    list_path = _get_list_path(sheet_path)
    rows = {
        number: _Hit(_encode_path(Path(hit.image), list_path.parent), hit.label, hit.score, hit.box)
        for number, hit in hits.items()
    }
    write_bytes(list_path, msgspec.json.encode(_HitList(compute_file_digest(sheet_path), rows)))


def read_hit_list(sheet_path: Path) -> dict[int, Detection]:
    """Return the hits of the contact sheet at `sheet_path` by number, with absolute image paths."""
    if not sheet_path.is_file():
        raise InputError(f"{sheet_path}: no such file; name a contact sheet that `find` wrote")
    list_path, advice = _get_list_path(sheet_path), "write the sheet again with `find --sheet`"
    try:
        hit_list = msgspec.json.decode(list_path.read_bytes(), type=_HitList)
    except OSError, ValueError:
        raise InputError(
            f"{sheet_path}: its list of hits, {list_path.name}, is missing or damaged; {advice}"
        ) from None
    if hit_list.sheet_digest != compute_file_digest(sheet_path):
        raise InputError(
            f"{sheet_path}: changed since `find` wrote it, so its numbers are unknown; {advice}"
        )
    return {
        number: Detection(hit.label, hit.score, hit.box, _decode_path(hit.image, list_path.parent))
        for number, hit in hit_list.hits.items()
    }


def _encode_path(image: Path, directory: Path) -> str:
    relative_path = make_relative_path(image.parent.resolve() / image.name, directory)
    return quote(relative_path, errors="surrogateescape")


def _decode_path(text: str, directory: Path) -> str:
    return os.path.normpath(directory / unquote(text, errors="surrogateescape"))


def _get_list_path(sheet_path: Path) -> Path:
    real_path = sheet_path.resolve()
    return real_path.with_name(f".{real_path.name}.hits")
