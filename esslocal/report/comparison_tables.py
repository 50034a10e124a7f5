"""Formatting a `Comparison` as JSON, CSV, or a table in `text`, `markdown` or `latex` format."""

import csv
import io
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from esslocal.formats.csv_table import escape_formula
from esslocal.report.scored_run import METRIC_TITLES_BY_TABLE, format_setting
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.text_tables import format_comment, render_table

if TYPE_CHECKING:
    from esslocal.report.comparison import Comparison, Method, Statistic

_FORMAT_NAMES = "text", "json", "csv", "markdown", "latex"


def format_comparison(comparison: Comparison, output_format: str, per_class: bool) -> str:
    """Format `comparison`, with no trailing newline. JSON and CSV ignore `per_class`."""
    if output_format not in _FORMAT_NAMES:
        raise InputError(
            f"output_format must be one of {', '.join(_FORMAT_NAMES)}; got {output_format!r}"
        )
    if output_format == "json":
        records = [_build_record(comparison, method) for method in comparison.methods]
        return json.dumps(records, indent=2)
    if output_format == "csv":
        return _format_csv(comparison)
    columns = list(_iter_columns(comparison, per_class, "−" if output_format == "latex" else "-"))
    header, *rows = zip(*([title, *cells] for title, cells in columns), strict=True)
    notes = [f"Protocol: {_join_protocols(comparison)}.", *list_notes(comparison)]
    if output_format != "text":  # A terminal shows the log, but a document does not.
        notes += [f"Warning: {warning}." for warning in comparison.warnings]
    comments = "\n".join(format_comment(note, output_format) for note in notes)
    return f"{render_table(header, rows, output_format)}\n\n{comments}"


def list_notes(comparison: Comparison) -> list[str]:
    """List the sentences that explain a table of `comparison`."""
    methods, notes = comparison.methods, []
    differences = [method.difference for method in methods if method.difference]
    if any(len(method.runs) > 1 for method in methods):
        notes.append("AP is the mean ± the standard deviation over runs.")
    if differences:
        notes.append("The gain is over the first row.")
    if any(difference.is_significant is not None for difference in differences):
        notes.append(
            "Its interval covers both seeds and test images. It is significant if that excludes 0."
        )
    if not all(difference.covers_seeds for difference in differences):
        notes.append(
            "Between two single runs, the interval covers only the test images, and the seed alone "
            "may explain the gain. Run more seeds to test it."
        )
    if hidden_keys := {*comparison.setting_keys} - {*comparison.list_setting_columns()}:
        count = format_count(len(hidden_keys), "setting")
        notes.append(f"The rows differ in {count} not shown here, which JSON and CSV list.")
    if comparison.chosen and len(methods) > 1:
        notes.append(f"Chosen, by validation AP: {comparison.chosen.name}.")
    return notes


def describe_significance(method: Method) -> str | None:
    """Return whether the method's gain is significant, in a word; None if it has no gain."""
    if method.difference is None:
        return None
    return {True: "yes", False: "no", None: "unknown"}[method.difference.is_significant]


def _join_protocols(comparison: Comparison) -> str:
    return ", ".join(sorted({method.runs[0].evaluation.protocol for method in comparison.methods}))


def _iter_columns(
    comparison: Comparison, per_class: bool, minus_sign: str
) -> Iterator[tuple[str, list[object]]]:
    """Yield the title and the cells of each column of the table."""

    def format_signed(*values: float) -> str:
        return " to ".join(f"{value:+z.3f}" for value in values).replace("-", minus_sign)

    methods, keys = comparison.methods, comparison.list_setting_columns()
    if len({method.source_name for method in methods}) > 1 or not keys:
        yield "method", [comparison.get_row_title(method) for method in methods]
    for key in keys:
        yield key, [format_setting(method.settings.get(key)) for method in methods]
    yield "runs", [len(method.runs) for method in methods]
    class_aps = [method.class_aps for method in methods]
    for label in comparison.classes if per_class else ():
        yield label, [_format_statistic(aps.get(label)) for aps in class_aps]
    yield "AP", [_format_statistic(method.ap) for method in methods]
    for key, title in METRIC_TITLES_BY_TABLE.get(comparison.table or "", {}).items():
        yield title, [method.metrics.get(key) for method in methods]
    if any(differences := [method.difference for method in methods]):
        intervals = [difference and difference.interval for difference in differences]
        yield "gain", [difference and format_signed(difference.ap) for difference in differences]
        yield "95% interval", [interval and format_signed(*interval) for interval in intervals]
        yield "significant", [describe_significance(method) for method in methods]
    if any(method.test for method in methods):
        test_aps = [method.test.ap if method.test else None for method in methods]
        yield "test AP", [_format_statistic(ap) for ap in test_aps]


def _format_statistic(statistic: Statistic | None) -> str | None:
    if statistic is None or statistic.mean is None:
        return None
    return " ± ".join(f"{value:.3f}" for value in statistic if value is not None)


def _build_record(comparison: Comparison, method: Method) -> dict[str, Any]:
    """Build the JSON object of `method`."""
    difference = method.difference
    record = {
        "name": method.name,
        "settings": method.settings,
        **_build_scores(method),
        "difference": difference
        and difference._asdict() | {"significant": difference.is_significant},
    }
    if comparison.chosen:
        test_scores = method.test and _build_scores(method.test)
        record |= {"chosen": method is comparison.chosen, "test": test_scores}
    return record


def _build_scores(method: Method) -> dict[str, Any]:
    return {
        "run_count": len(method.runs),
        "mean_ap": method.ap.mean,
        "std_ap": method.ap.std,
        "classes": {
            label: {"mean_ap": ap.mean, "std_ap": ap.std} for label, ap in method.class_aps.items()
        },
        "protocol": method.runs[0].evaluation.protocol,
        "metrics": method.metrics,
        "runs": [
            {"path": run.path, "seed": run.seed, "ap": run.evaluation.mean.ap}
            for run in method.runs
        ],
    }


def _format_csv(comparison: Comparison) -> str:
    """Format a line per method, with every differing setting and class at full precision."""
    rows = [_build_csv_row(comparison, method) for method in comparison.methods]
    header = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]
        for cells in (header, *(map(row.get, header) for row in rows))
    )
    return buffer.getvalue().removesuffix("\n")


def _build_csv_row(comparison: Comparison, method: Method) -> dict[str, object]:
    row: dict[str, object] = {"name": method.name}
    for key in comparison.setting_keys:
        value = method.settings.get(key)
        row[key] = value if type(value) in (int, float) else format_setting(value)
    difference = method.difference
    low, high = (difference and difference.interval) or (None, None)
    row |= {"run_count": len(method.runs), "mean_ap": method.ap.mean, "std_ap": method.ap.std}
    row |= {"gain": difference and difference.ap, "gain_low": low, "gain_high": high}
    row |= {"significant": describe_significance(method), **method.metrics}
    if comparison.chosen:
        row["chosen"] = "yes" if method is comparison.chosen else "no"
    if method.test:
        row |= {"test_mean_ap": method.test.ap.mean, "test_std_ap": method.test.ap.std}
    for label, ap in method.class_aps.items():
        row |= {f"{label} mean_ap": ap.mean, f"{label} std_ap": ap.std}
    return row
