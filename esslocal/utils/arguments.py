"""Validation of the arguments that several functions of the Python API share."""

import importlib
import os
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex

from esslocal.utils.errors import InputError

StrPath = str | os.PathLike[str]


def make_argument_error(parameter: str, expected: str, value: object) -> InputError:
    """Return the error for a `value` of `parameter` that is not as `expected` describes."""
    value_text = " ".join(reprlib.repr(value).split())
    return InputError(f"{parameter} must be {expected}; got {value_text}")


def parse_path(parameter: str, value: object) -> Path:
    """Convert a non-empty string or path-like `value` to a path, expanding `~` as a shell does."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise make_argument_error(parameter, "a path", value)
    path = Path(os.fsdecode(value))
    return path if os.path.lexists(path) else Path(os.path.expanduser(path))  # noqa: PTH111


def parse_names(parameter: str, value: object) -> list[str]:
    """Convert one name, or a non-empty iterable of names, to a list."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise make_argument_error(parameter, "a name or a non-empty list of names", value)
    return [*map(str, names)]


def check_count(parameter: str, value: object) -> None:
    """Raise an `InputError` unless `value` is an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or value.__index__() < 1:
        raise make_argument_error(parameter, "a positive integer", value)


def check_device(device: object) -> None:
    """Raise an `InputError` unless `device` has the form of a device name."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?|mps", device):
        raise make_argument_error("device", "auto, cpu, cuda, cuda:N or mps", device)


def import_optional(package: str, function_name: str) -> Any:
    """Import a `package` that is not a dependency, for the function `function_name`."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(f"{function_name} needs {package}; run pip install {package}") from None


def parse_split(split: object) -> str | None:
    """Convert the name of a split, or the path of a list file, to a string. None is unchanged."""
    if split is None:
        return None
    if not isinstance(split, str | os.PathLike) or not os.fspath(split):
        raise make_argument_error("split", "the name of a split or the path of a list file", split)
    return os.fsdecode(split)
