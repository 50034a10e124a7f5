"""Writes docs/settings.md from the families' settings types and the docstring of each field."""

import ast
import functools
import inspect
import itertools
import json
import textwrap
from pathlib import Path

import msgspec
from msgspec.inspect import DictType, LiteralType, StructType, type_info

from esslocal.detectors.registry import BUILT_IN_FAMILIES, find_family
from esslocal.settings import Config

_PAGE_HEADER = """# Settings

Each family has its own settings, listed here with their defaults. A [config](configs.md) overrides
some of them, and `esslocal configs NAME --all` prints the result. `python -m scripts.settings_page`
generates this page from the settings types.
"""


@functools.cache
def read_field_docstrings(settings_type):
    """Map each attribute of `settings_type` to its docstring, which may be in a base class."""
    docstrings = {}
    struct_types = [base for base in settings_type.__mro__ if issubclass(base, msgspec.Struct)]
    for base in reversed(struct_types[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for statement, successor in itertools.pairwise(body):
            if isinstance(statement, ast.AnnAssign) and isinstance(successor, ast.Expr):
                docstrings[statement.target.id] = " ".join(successor.value.value.split())
    return docstrings


def format_rows(info, prefix="", defaults=None):
    """Yield a Markdown table row for each setting of the msgspec struct type `info`."""
    for field in info.fields:
        key = prefix + field.encode_name
        default = field.default if defaults is None else getattr(defaults, field.name)
        if isinstance(field.type, StructType):
            yield from format_rows(field.type, f"{key}.", default or None)
        elif isinstance(field.type, DictType):
            yield from format_rows(field.type.value_type, f"{key}.NAME.")
        else:
            default_text = (
                "" if default in (None, msgspec.NODEFAULT) else f"`{json.dumps(default)}`"
            )
            meaning = read_field_docstrings(info.cls)[field.name]
            if isinstance(field.type, LiteralType) and len(field.type.values) > 1:
                meaning += f" One of {', '.join(f'`{value}`' for value in field.type.values)}."
            yield f"| `{key}` | {default_text} | {meaning} |"


def render_settings_page():
    """Return the page as Markdown. Each row occurs once, under the families that share it."""
    title_by_row = dict.fromkeys(format_rows(type_info(Config)), "Every family")
    rows_by_family = {
        name: list(format_rows(type_info(find_family(name).settings)))
        for name in sorted(BUILT_IN_FAMILIES)
    }
    for row in itertools.chain(*rows_by_family.values()):
        families = [f"`{name}`" for name, rows in rows_by_family.items() if row in rows]
        title_by_row.setdefault(row, " and ".join(families))
    sections = [
        f"## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        + "".join(f"{row}\n" for row in title_by_row if title_by_row[row] == title)
        for title in dict.fromkeys(title_by_row.values())
    ]
    return "\n".join([_PAGE_HEADER, *sections])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/settings.md").write_text(render_settings_page(), "utf-8")
