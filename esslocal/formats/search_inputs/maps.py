"""Score maps, and stacks of them, saved by `numpy.save`."""

import math
from pathlib import Path

import numpy as np

from esslocal.utils import limits
from esslocal.utils.errors import InputError, log
from esslocal.utils.types import Array

_MAX_CHANNEL_COUNT = 4


def read_map(path: Path, index: int | None = None) -> Array:
    """Read a 2-D real array from a `.npy` file, or the map at `index` of a 3-D stack."""
    memmap = _open_array(path)
    if index is not None:
        memmap = memmap[index]
    if memmap.ndim != 2:
        raise InputError(f"{path}: has the shape {memmap.shape}; save one 2-D array")
    return np.array(memmap, memmap.dtype.newbyteorder("="), order="C")


def read_stack_length(path: Path) -> int | None:
    """Return n if a `.npy` file has the shape (n, height, width), or None if it is one map."""
    memmap = _open_array(path)
    if memmap.ndim == 2:
        return None
    if memmap.shape[2] <= _MAX_CHANNEL_COUNT < memmap.shape[0]:
        log.warning(
            "%s: reading the shape %s as (maps, height, width); if its last axis holds the "
            "channels, move that to the front",
            path,
            memmap.shape,
        )
    return len(memmap)


def _open_array(path: Path) -> Array:
    """Memory-map a map or a stack, validating the header without loading any values."""
    try:
        memmap = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    except Exception:  # A damaged header raises many exception types in Python's own parser.
        raise InputError(
            f"{path}: not a complete .npy file of numbers; save the map with numpy.save"
        ) from None
    if memmap.ndim not in (2, 3) or not memmap.size or memmap.dtype.kind not in "biuf":
        raise InputError(
            f"{path}: has dtype {memmap.dtype} and shape {memmap.shape}; "
            "save a non-empty (height, width) or (maps, height, width) array of real numbers"
        )
    if math.prod(memmap.shape[-2:]) > limits.MAX_MAP_CELLS:
        raise InputError(f"{path}: over the limit of {limits.MAX_MAP_CELLS:,} cells; scale it down")
    return memmap
