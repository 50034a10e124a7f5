"""Loads config files and `--set` overrides: merges their tables, and validates the result."""

import functools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.inspect import DictType, StructType, type_info

from esslocal.backbones.pretrained import has_deep_extra
from esslocal.detectors.registry import BUILT_IN_FAMILIES, find_family
from esslocal.settings import Config, Table, as_table, flatten_table, select_settings
from esslocal.utils.errors import InputError
from esslocal.utils.files import get_resource_path

_CONFIG_DIRECTORY = get_resource_path("configs")
_MAX_FILE_BYTES = 2**20
_LISTING_HINT = "`esslocal configs NAME --all` lists the settings"

_get_type_info: Any = functools.cache(type_info)


def get_default_name(has_boxes: bool = True) -> str:
    """Return the name of the default config: `deep` if its extra is installed, else `classic`.

    It is `weak` if the training split has image-level labels only, as `has_boxes` states.
    """
    if not has_boxes:
        return "weak"
    return "deep" if has_deep_extra() else "classic"


def list_config_names() -> list[str]:
    """List the names of the configs that come with the package."""
    return sorted(path.stem for path in _CONFIG_DIRECTORY.glob("*.toml"))


def locate_config(name: str, directory: Path = Path()) -> Path:
    """Return the file of a named config, or resolve the path `name` relative to `directory`."""
    names = list_config_names()
    path = _CONFIG_DIRECTORY / f"{name}.toml" if name in names else directory / name
    if not path.is_file():
        raise InputError(f"no config {name!r}; name a TOML file or one of {', '.join(names)}")
    return path.resolve()


def read_table(path: Path, format_1: bool = False, descendants: tuple[Path, ...] = ()) -> Table:
    """Read a config file, and merge its settings over those of the config that it `extends`.

    With `format_1`, a named config has the values that it had for work directories of format 1.
    `descendants` are the files that extend this one, for detecting cycles.
    """
    if path in descendants:
        raise InputError(f"{path}: a config may not extend itself")
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(f"{path}: a config may not be larger than 1 MiB; got {size:,} bytes")
    try:
        file_table, parent_table = tomllib.loads(path.read_text("utf-8-sig")), {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid UTF-8 TOML ({error})") from None
    if "extends" in file_table:
        parent = locate_config(str(file_table.pop("extends")), path.parent)
        if format_1 and parent.parent == _CONFIG_DIRECTORY.resolve():
            legacy_parent = _CONFIG_DIRECTORY / "format-1" / parent.name
            parent, format_1 = legacy_parent if legacy_parent.is_file() else parent, False
        parent_table = read_table(parent, format_1, (*descendants, path))
    table = _restrict_to_family(_merge_tables(parent_table, file_table))
    _reject_unused_settings(file_table, table, str(path), allow_defaults=True)
    return table


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Load a named config or a config file, and apply the `KEY=VALUE` `overrides`."""
    return from_table(read_table(locate_config(name)), overrides, name)


def from_table(
    table: Table,
    overrides: Sequence[str] = (),
    source: str = "config",
    saved_overrides: Sequence[str] = (),
) -> Config:
    """Validate `table` and convert it to its family's settings type.

    Parameters
    ----------
    overrides
        `KEY=VALUE` strings. One that would have no effect raises an `InputError`.
    source
        The config's name in error messages.
    saved_overrides
        Overrides from earlier commands. They are applied first, and need not have an effect.
    """
    changes = _apply_overrides({}, overrides)
    table = _restrict_to_family(_apply_overrides(table, [*saved_overrides, *overrides]))
    _reject_unused_settings(changes, table, source)
    family = find_family(table["family"])
    for field in _get_type_info(family.settings).fields:
        key = field.encode_name
        if isinstance(field.type, DictType) and isinstance(entries := table.get(key), dict):
            table[key] = {
                name: entry for name, entry in sorted(entries.items()) if entry is not False
            }
            if isinstance(entry_type := field.type.value_type, StructType):
                for name, entry in table[key].items():  # msgspec would not name the invalid entry.
                    _convert_table(entry, entry_type.cls, f"{source}, {key}.{name}")
    config: Config = _convert_table(table, family.settings, source)
    for pattern, requirement in family.idle(config).items():
        for key in select_settings(changes, [pattern]):
            raise InputError(f"{source}: {key} is used only with {requirement}")
    return config


def with_values(table: Table, values: Table) -> Table:
    """Return a copy of the nested `table` in which the dotted keys of `values` are set."""
    for key, value in values.items():
        for component in reversed(key.split(".")):
            value = {component: value}
        table = _merge_tables(table, value)
    return table


def _restrict_to_family(table: Table) -> Table:
    """Set the table's `family`, and drop the settings that this family does not have.

    A format-1 table names no family. There, and between `words` and `pooled`, the learner decides.
    """
    name, localizer = str(table.get("family", "words")), table.get("localizer")
    if name in ("words", "pooled") and isinstance(localizer, dict) and "learner" in localizer:
        name = "pooled" if localizer["learner"] == "dense" else "words"
    return dict(_drop_unknown_keys(table, _get_type_info(find_family(name).settings)), family=name)


def _drop_unknown_keys(value: Any, info: Any) -> Any:
    """Recursively drop the keys of `value` that the msgspec type `info` has no field for."""
    if isinstance(value, dict) and isinstance(info, DictType):
        return {key: _drop_unknown_keys(entry, info.value_type) for key, entry in value.items()}
    if isinstance(value, dict) and isinstance(info, StructType):
        field_types = {field.encode_name: field.type for field in info.fields}
        return {
            key: _drop_unknown_keys(entry, field_types[key])
            for key, entry in value.items()
            if key in field_types
        }
    return value


def _reject_unused_settings(
    requested: Table, table: Table, source: str, allow_defaults: bool = False
) -> None:
    """Raise an `InputError` if a setting of `requested` is absent from the restricted `table`.

    `allow_defaults` accepts another family's setting at its default value, because
    `configs NAME --all` printed those in format 1 and config files still contain them.
    """
    family, used_settings = table["family"], flatten_table(table)
    if requested.get("family", family) != family:
        raise InputError(
            f"{source}: family = {requested['family']} conflicts with localizer.learner, which "
            f"selects the {family} family; change one of them"
        )
    for key, value in flatten_table(requested).items():
        if key in used_settings:
            continue
        for other_family in BUILT_IN_FAMILIES:
            info = _get_type_info(find_family(other_family).settings)
            if key in flatten_table(_drop_unknown_keys(requested, info)):
                if allow_defaults and _collect_defaults(info).get(key) == value:
                    break
                raise InputError(
                    f"{source}: the {family} family does not use {key}, a setting of the "
                    f"{other_family} family; remove it, or choose such a config from "
                    "`esslocal configs`"
                )
        else:
            raise InputError(f"{source}: unknown setting `{key}`; {_LISTING_HINT}")


def _collect_defaults(info: StructType) -> Table:
    """Return the default values of a settings type, by dotted key."""
    defaults = {
        field.encode_name: field.default
        for field in info.fields
        if field.default is not msgspec.NODEFAULT
    }
    return flatten_table(as_table(defaults))


def _convert_table(table: Any, settings_type: type, source: str) -> Any:
    """Convert `table` to `settings_type`, and report a validation error as an `InputError`."""
    try:
        return msgspec.convert(table, settings_type)
    except msgspec.ValidationError as error:
        cause = re.sub(r" - at `\$\.?", " in `", str(error))
        is_conflict = isinstance(error.__cause__, ValueError)
        hint = "" if is_conflict else f"; {_LISTING_HINT}"
        raise InputError(f"{source}: {cause}{hint}") from None


def _apply_overrides(table: Table, overrides: Sequence[str]) -> Table:
    return functools.reduce(_merge_tables, map(_parse_override, overrides), table)


def _parse_override(override: str) -> Table:
    """Parse `KEY=VALUE` into a nested table. A value that is not valid TOML is a string."""
    key, separator, text = (part.strip() for part in override.partition("="))
    if not (separator and key):
        raise InputError(f"cannot parse the setting {override!r}; write it as KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    return with_values({}, {key: value})


def _merge_tables(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_tables(base.get(key), value) for key, value in changes.items()}
