"""Conversion of a Python caller's dictionary of settings to the syntax of `--set`."""

import json
import os
from collections.abc import Iterator, Mapping
from numbers import Real

from esslocal.utils.arguments import make_argument_error


def format_overrides(settings: object) -> list[str]:
    """Convert a dictionary of settings, flat or nested, to the `KEY=VALUE` form of `--set`."""
    if settings is None:
        return []
    if not isinstance(settings, Mapping):
        raise make_argument_error("settings", 'a dictionary, such as {"seed": 1}', settings)
    return [*_iter_overrides(settings, "")]


def _iter_overrides(settings: Mapping[object, object], prefix: str) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _iter_overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_format_toml_value(f'{prefix}{key}', value)}"


def _format_toml_value(key: str, value: object) -> str:
    match value.tolist() if hasattr(value, "tolist") else value:  # NumPy scalars and arrays.
        case bool(flag):
            return str(flag).lower()
        case Real() as number:
            return str(number)
        case str() | os.PathLike() as text:
            return json.dumps(os.fsdecode(text), ensure_ascii=False)
        case list(items) | tuple(items):
            return f"[{', '.join(_format_toml_value(key, item) for item in items)}]"
        case {**entries} if not entries:
            return "{}"
    raise make_argument_error(f"settings[{key!r}]", "a number, string, boolean or list", value)
