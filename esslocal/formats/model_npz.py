"""The model file: an `.npz` of numeric arrays, one of which is a JSON header. No pickling."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from esslocal.utils.errors import InputError
from esslocal.utils.files import write_atomically
from esslocal.utils.types import Arrays

MODEL_FORMAT_VERSION = 3
MAX_BYTES = 2**30
MAX_ARRAYS = 50_000
MAX_HEADER_BYTES = 2**24


def write_archive(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Write `header` and `arrays` atomically. Equal content gives identical bytes."""
    if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
        raise InputError(
            f"{path}: the model would be over 1 GiB; use fewer visual words or smaller networks"
        )
    header_json = json.dumps({"format": MODEL_FORMAT_VERSION, **header}).encode()
    members = arrays | {"header": np.frombuffer(header_json, np.uint8)}
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, array in sorted(members.items()):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(path: Path) -> tuple[dict[str, Any], Arrays]:
    """Return a model file's header and arrays. Raise `InputError` unless all values are finite."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            members = zipfile.ZipFile(file).infolist()
            if len(members) > MAX_ARRAYS or sum(member.file_size for member in members) > MAX_BYTES:
                raise InputError(
                    f"{path}: over the limit of 1 GiB and {MAX_ARRAYS:,} arrays for a model"
                )
            header = json.loads(archive["header"][:MAX_HEADER_BYTES].tobytes())
            check_format_version(path, header["format"])
            arrays = {name: archive[name] for name in archive.files if name != "header"}
        if not all(
            array.dtype.kind in "fiub" and np.isfinite(array).all() for array in arrays.values()
        ):
            raise ValueError("an array has non-numeric or non-finite values")
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror or error}); check the path"
        ) from None
    except (
        AttributeError,
        EOFError,
        IndexError,
        KeyError,
        MemoryError,
        OverflowError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        raise make_damaged_model_error(path) from None
    return header, arrays


def check_format_version(path: Path, version: object) -> None:
    """Raise `InputError` if this release cannot read model format `version`."""
    if version not in range(1, MODEL_FORMAT_VERSION + 1):
        raise InputError(
            f"{path}: has model format {version!r}, and this release reads up to format "
            f"{MODEL_FORMAT_VERSION}; upgrade esslocal"
        )


def make_damaged_model_error(path: Path | str) -> InputError:
    """Return the error for a model file whose content is invalid."""
    return InputError(
        f"{path}: damaged, or not an esslocal model; create it again with `esslocal train`"
    )
