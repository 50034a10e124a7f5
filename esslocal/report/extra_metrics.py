"""Metrics that only some runs add to the formatted output: CorLoc, and AP by fold or by round."""

import json
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from esslocal.scoring.evaluate import Evaluation
from esslocal.utils.errors import format_count
from esslocal.utils.text_tables import format_cell, format_comment, render_table

_JSON_KEY_BY_METRIC = {"AP": "ap", "AP50": "ap50", "COCO AP": "coco_ap"}


class RoundMetrics(NamedTuple):
    """One labelling round's mean metrics, by column title."""

    number: int
    train_image_count: int
    metrics: dict[str, float | None]


def append_corloc(metrics_text: str, evaluation: Evaluation, output_format: str) -> str:
    """Add the CorLoc of each class and their mean to `metrics_text`, in `output_format`."""
    corloc_by_class = {label: metrics.corloc for label, metrics in evaluation.classes.items()}
    if output_format == "json":
        document = json.loads(metrics_text)
        for label, corloc in corloc_by_class.items():
            document["classes"][label]["corloc"] = corloc
        document["mean"]["corloc"] = evaluation.mean.corloc
        return json.dumps(document, indent=2)
    rows = [*corloc_by_class.items(), ("mean", evaluation.mean.corloc)]
    return f"{metrics_text}\n\n{render_table(['class', 'CorLoc'], rows, output_format)}"


def append_rounds(
    metrics_text: str, rounds: Sequence[RoundMetrics], image_count: int, output_format: str
) -> str:
    """Add the metrics of consecutive `rounds`, on the same `image_count` test images."""
    if output_format == "json":
        entries = [
            {"round": row.number, "train_images": row.train_image_count, "test_images": image_count}
            | {_JSON_KEY_BY_METRIC[name]: value for name, value in row.metrics.items()}
            for row in rounds
        ]
        return json.dumps(json.loads(metrics_text) | {"rounds": entries}, indent=2)
    comment = f"Both rounds on {format_count(image_count, 'test image')} that neither has seen:"
    header = ["round", "training images", *rounds[0].metrics]
    rows = [[row.number, row.train_image_count, *row.metrics.values()] for row in rounds]
    table = render_table(header, rows, output_format)
    return "\n\n".join([metrics_text, format_comment(comment, output_format), table])


def append_fold_aps(
    metrics_text: str, fold_aps: Sequence[float | None], image_count: int, output_format: str
) -> str:
    """Add each fold's mean AP, and their mean and standard deviation, to pooled `metrics_text`."""
    defined = [ap for ap in fold_aps if ap is not None]
    mean = statistics.fmean(defined) if defined else None
    deviation = statistics.stdev(defined) if len(defined) > 1 else None
    if output_format == "json":
        folds = {"count": len(fold_aps), "ap": fold_aps, "mean_ap": mean, "std_ap": deviation}
        return json.dumps(json.loads(metrics_text) | {"folds": folds}, indent=2)
    comments = (
        "The metrics above pool the out-of-fold detections in "
        f"{format_count(image_count, 'image')}.",
        f"Mean AP by fold: {', '.join(map(format_cell, fold_aps))} (mean {format_cell(mean)}, "
        f"standard deviation {format_cell(deviation)}).",
    )
    lines = [format_comment(comment, output_format) for comment in comments]
    return "\n".join([metrics_text, "", *lines])
