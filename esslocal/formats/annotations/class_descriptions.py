"""Tables that give the names of classes whose labels are machine ids, such as `/m/01yrx`."""

from collections import Counter
from pathlib import Path

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.csv_table import read_table
from esslocal.utils.paths import filter_by_suffix, get_basename
from esslocal.utils.text_io import read_file_head

MACHINE_ID_PREFIXES = ("/m/", "/g/")


def read_class_descriptions(root: Path, files: list[str]) -> dict[str, str]:
    """Map machine ids to names, from the two-column CSV `files` with `class` in their name.

    A name that several ids share is followed by the id, so that the classes stay distinct.
    """
    names: dict[str, str] = {}
    for file in filter_by_suffix(files, "csv"):
        if "class" not in get_basename(file).lower():
            continue
        start = read_file_head(root / file)
        if any(prefix.encode() in start for prefix in MACHINE_ID_PREFIXES) and (
            table := read_table(root / file, _is_description)
        ):
            rows = filter(_is_description, [table.header, *table.rows.values()])
            names |= {machine_id: name.strip() for machine_id, name in rows}
    name_counts = Counter(map(casefold_label, names.values()))
    return {
        machine_id: name if name_counts[casefold_label(name)] == 1 else f"{name} ({machine_id})"
        for machine_id, name in names.items()
    }


def _is_description(row: list[str]) -> bool:
    return len(row) == 2 and row[0].startswith(MACHINE_ID_PREFIXES) and bool(row[1].strip())
