"""Formatting evaluation metrics as JSON, or as tables in `text`, `markdown` or `latex` format."""

import json
import math
from typing import Any

import numpy as np

from esslocal.report.published import load_published
from esslocal.scoring.evaluate import Evaluation, Metrics
from esslocal.scoring.ordinary import Ordinary
from esslocal.utils.text_tables import format_comment, render_table

_MAX_CONFUSION_CLASSES = 10
"""The confusion matrix of more classes would not fit a terminal."""


def format_metrics_json(
    evaluation: Evaluation, baseline: Evaluation | None, metrics: Ordinary | None
) -> str:
    """Merge the evaluation, the baseline and `metrics` into the output of `evaluate --json`."""
    document = evaluation.as_json() | ({"baseline": baseline.as_json()} if baseline else {})
    if metrics:
        extra = metrics.as_json()
        for label, class_metrics in extra.pop("classes").items():
            document["classes"][label] |= class_metrics
        document["mean"] |= extra.pop("mean")
        document |= extra
    return json.dumps(document, indent=2)


def format_detection_metrics(evaluation: Evaluation, metrics: Ordinary, output_format: str) -> str:
    """Format the metrics by class and by object size, and the confusion matrix.

    If `evaluation` uses an 11-point protocol, its AP gets an extra column.
    """
    header = ["class", "objects", "AP50", "COCO AP", "precision", "recall", "F1", "count error"]
    named_metrics = [*metrics.classes.items(), ("mean", metrics.mean)]
    rows = [[name, *values[: len(header) - 1]] for name, values in named_metrics]
    if evaluation.protocol not in ("voc2010", "coco"):
        header.append(f"{evaluation.protocol} AP")
        for row, (_, values) in zip(rows, _list_with_mean(evaluation), strict=True):
            row.append(values.ap)
    size_rows = [[name, *values] for name, values in metrics.sizes.items()]
    comments = [
        "Protocol: voc2010 for AP50, and coco for COCO AP",
        f"Precision, recall, F1 and count error per image are at {describe_threshold(metrics)}",
    ]
    if metrics.best and not metrics.is_threshold_tuned:
        threshold, f1 = metrics.best
        comments.append(
            f"On these images F1 is best, {f1:.3f}, at --min-score {format_threshold(threshold)}"
        )
    blocks = [
        "\n".join(format_comment(f"{comment}.", output_format) for comment in comments),
        render_table(header, rows, output_format),
        render_table(["size", "objects", "COCO AP"], size_rows, output_format),
        render_table(*build_confusion_table(metrics, _MAX_CONFUSION_CLASSES), output_format),
    ]
    return "\n\n".join(blocks)


def describe_threshold(metrics: Ordinary) -> str:
    """Describe the score threshold in a noun phrase that says if it was tuned on the test set."""
    if metrics.is_threshold_tuned:
        return f"the threshold that suits these images best, {format_threshold(metrics.threshold)}"
    return f"the threshold of {metrics.threshold:g}"


def format_threshold(threshold: float) -> str:
    """Round down to three decimals, so that a detection with exactly this score still passes."""
    return f"{math.floor(threshold * 1000) / 1000:g}"


def build_confusion_table(metrics: Ordinary, max_classes: int) -> tuple[list[str], list[list[Any]]]:
    """Return the header and rows of the confusion matrix.

    With more than `max_classes` classes, the table lists that many of the most frequent errors.
    """
    gt_names, predicted_names = [*metrics.classes, "(no object)"], [*metrics.classes, "(missed)"]
    counts = metrics.confusion
    if len(metrics.classes) <= max_classes:
        rows = [[name, *row] for name, row in zip(gt_names, counts.tolist(), strict=True)]
        rows[-1][-1] = None
        return ["true, found as", *predicted_names], rows
    error_counts = counts * ~np.eye(len(counts), dtype=bool)
    top_indices = np.argsort(-error_counts, None, "stable")[:max_classes]
    rows = [
        [gt_names[row], predicted_names[column], int(error_counts[row, column])]
        for row, column in zip(*np.unravel_index(top_indices, counts.shape), strict=True)
        if error_counts[row, column]
    ]
    return ["commonest mistakes", "found as", "count"], rows


def format_voc_metrics(
    evaluation: Evaluation,
    baseline: Evaluation | None,
    output_format: str,
    is_official_test_set: bool,
) -> str:
    """Format AP, total recall and total precision, beside the central box `baseline` if given.

    The published tables follow, for the official VOC2006 test set under its own protocol.
    """
    header = ["class", "AP", "total recall", "total precision"]
    rows = [[name, *values] for name, values in _list_with_mean(evaluation)]
    if baseline:
        header += ["central box AP", "central box recall"]
        for row, (_, values) in zip(rows, _list_with_mean(baseline), strict=True):
            row += [values.ap, values.total_recall]
    blocks = [
        format_comment(f"Protocol: {evaluation.protocol}", output_format),
        render_table(header, rows, output_format),
    ]
    if is_official_test_set and evaluation.protocol == "voc2006":
        blocks += _format_published_tables(evaluation, output_format)
    return "\n\n".join(blocks)


def _list_with_mean(evaluation: Evaluation) -> list[tuple[str, Metrics]]:
    return [*evaluation.classes.items(), ("mean", evaluation.mean)]


def _format_published_tables(evaluation: Evaluation, output_format: str) -> list[str]:
    """Format each published table, with this run's rows appended, as a title and a body."""
    classes, tables = list(evaluation.classes), load_published()
    ap, recall, precision = zip(*evaluation.classes.values(), strict=True)
    run_rows_by_table = {
        "table2": {"this run": ap},
        "table3": {"this run: total recall": recall, "this run: total precision": precision},
    }
    blocks = []
    for key, run_rows in run_rows_by_table.items():
        named_rows = *tables[key].select_classes(classes).items(), *run_rows.items()
        rows = [[name, *values] for name, values in named_rows]
        blocks += [
            format_comment(tables[key].title, output_format),
            render_table(["method", *classes], rows, output_format),
        ]
    return blocks
