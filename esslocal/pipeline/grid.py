"""Expands a grid of settings into variants: one list of `KEY=VALUE` overrides per combination."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from esslocal import config as configs
from esslocal.pipeline.workdir import RunOptions
from esslocal.settings import Config
from esslocal.utils.errors import InputError

Grid = dict[str, list[str]]
"""The values of each dotted key, in the syntax of `--set`."""
_TOKEN_PATTERN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


class Variant(NamedTuple):
    """One combination of a grid's values, and the config that it gives."""

    overrides: list[str]
    config: Config


def parse_grid(arguments: Sequence[str]) -> Grid:
    """Parse `KEY=V1,V2` arguments. A comma inside brackets or quotes is part of a value."""
    grid: Grid = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        values, depth = [""], 0
        for token in _TOKEN_PATTERN.findall(text):
            depth += _DEPTH_CHANGES.get(token, 0)
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        values = [value.strip() for value in values]
        if depth or not (key.strip() and all(values)):
            raise InputError(f"cannot parse --grid {argument!r}; write it as KEY=V1,V2")
        grid.setdefault(key.strip(), []).extend(values)
    return grid


def to_grid(values_by_key: Mapping[str, Iterable[Any]]) -> Grid:
    """Convert Python or NumPy values to the syntax of `--set`. Strings are kept as they are."""
    if not isinstance(values_by_key, Mapping):
        raise InputError(f"grid must map each setting to a list of values; got {values_by_key!r}")
    grid: Grid = {}
    for key, values in values_by_key.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        grid[key] = [
            value if isinstance(value, str) else json.dumps(value, default=_to_builtin)
            for value in (values if is_list else ())
        ]
        if not grid[key]:
            raise InputError(f"grid[{key!r}] must be a non-empty list of values; got {values!r}")
    return grid


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def build_variant(options: RunOptions, overrides: Sequence[str]) -> Variant:
    """Apply `overrides` to the config of `options`. They need not have an effect."""
    all_overrides = [*options.overrides, *overrides]
    config = configs.from_table(options.config_table, (), options.config, all_overrides)
    return Variant(list(overrides), config)


def expand_grid(grid: Grid, options: RunOptions) -> tuple[list[Variant], list[str]]:
    """Return the distinct variants of the config of `options`, and a message per invalid one.

    A setting is omitted from the variants in which it has no effect. Raises an `InputError` if it
    has an effect in none, or if no variant is valid.
    """
    axes = [[f"{key}={value}" for value in dict.fromkeys(values)] for key, values in grid.items()]
    variants, errors = list[Variant](), []
    active_keys, inactive_errors = set[str](), dict[str, InputError]()
    for combination in itertools.product(*axes):
        try:
            build_variant(options, combination)
        except InputError as error:
            errors.append(f"{','.join(combination)}: {error}")
            continue
        active_overrides, all_overrides = [], [*options.overrides, *combination]
        for key, override in zip(grid, combination, strict=True):
            try:
                configs.from_table(options.config_table, [override], options.config, all_overrides)
            except InputError as error:
                inactive_errors[key] = error
            else:
                active_keys.add(key)
                active_overrides.append(override)
        variant = build_variant(options, active_overrides)
        if all(variant.config != other.config for other in variants):
            variants.append(variant)
    if not variants:
        raise InputError(errors[0])
    for key, inactive_error in inactive_errors.items():
        if key not in active_keys:
            raise inactive_error
    return variants, errors
