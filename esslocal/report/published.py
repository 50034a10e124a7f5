"""The published VOC2006 results that a run is compared with."""

import hashlib
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from esslocal.boxes import Annotation
from esslocal.utils.files import get_resource_path


@dataclass(frozen=True)
class Table:
    """A published table. `rows` maps each row's name to its values by lower-case class name."""

    key: str
    title: str
    source: str
    note: str
    rows: dict[str, dict[str, float]]

    def select_classes(self, classes: Sequence[str]) -> dict[str, list[float | None]]:
        """Return each row's values for `classes`, omitting the rows that have none."""
        rows = {
            name: [row.get(label.casefold()) for label in classes]
            for name, row in self.rows.items()
        }
        return {name: row for name, row in rows.items() if any(row)}


def load_published() -> dict[str, Table]:
    """Load the tables by key: `table2` and `table3` of the technical report, and `talk`."""
    return {table["key"]: Table(**table) for table in _read_published_file()["tables"]}


def is_official_test_set(annotations: Sequence[Annotation]) -> bool:
    """Return whether `annotations` have exactly the image ids and object counts of VOC2006 test."""
    expected = _read_published_file()["test_set"]
    ids = "\n".join(sorted(annotation.id for annotation in annotations))
    if hashlib.sha256(ids.encode(errors="replace")).hexdigest() != expected["ids_digest"]:
        return False
    object_counts = Counter(
        label.casefold()
        for annotation in annotations
        for label in annotation.select(~annotation.difficult).labels
    )
    return bool(object_counts == expected["object_counts"])


def _read_published_file() -> dict[str, Any]:
    return tomllib.loads(get_resource_path("data/published.toml").read_text("utf-8"))
