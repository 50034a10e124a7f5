"""The HTML report on one or more runs: a single file with no scripts or external resources."""

from collections.abc import Sequence

import numpy as np

from esslocal.report.comparison import Comparison
from esslocal.report.comparison_tables import describe_significance, list_notes
from esslocal.report.gallery import render_detection_gallery, render_issue_gallery
from esslocal.report.metric_tables import (
    build_confusion_table,
    describe_threshold,
    format_threshold,
)
from esslocal.report.published import is_official_test_set, load_published
from esslocal.report.scored_run import METRIC_TITLES_BY_TABLE, RECALL_LEVELS, format_setting
from esslocal.report.summary import RunResults, Summary
from esslocal.report.templating import create_environment
from esslocal.scoring.bootstrap import RESAMPLE_COUNT
from esslocal.scoring.curves import compute_pr_curve
from esslocal.scoring.matching import Matching
from esslocal.settings import flatten_table
from esslocal.utils.types import Array

_MAX_CURVE_POINTS = 200
"""More points per curve would enlarge the page with no visible difference."""
_MAX_LISTED_ISSUES = 500
"""The limit on the label issues of each type that the page lists."""


def render_page(runs: Sequence[RunResults], comparison: Comparison | None = None) -> str:
    """Render the report as HTML, with a section for each of `runs`.

    The page starts with `comparison` if that has several runs. By default it compares `runs`.
    """
    summaries = [Summary(run) for run in runs]
    comparison = comparison or Comparison([summary.scored for summary in summaries])
    environment = create_environment()
    environment.filters |= {
        "flatten_settings": flatten_table,
        "format_metric": _format_metric,
        "format_pr_curve": _format_pr_curve,
        "format_threshold": format_threshold,
        "format_setting": format_setting,
    }
    return environment.get_template("page.html").render(
        summaries=summaries,
        comparison=comparison,
        method_index_by_path={
            run.path: index
            for index, method in enumerate(comparison.methods)
            for run in method.runs
        },
        metric_titles=METRIC_TITLES_BY_TABLE["voc" if runs[0].year else "ordinary"],
        recall_levels=RECALL_LEVELS,
        published=load_published(),
        resample_count=RESAMPLE_COUNT,
        max_listed_issues=_MAX_LISTED_ISSUES,
        build_confusion_table=build_confusion_table,
        describe_threshold=describe_threshold,
        format_svg_points=_format_svg_points,
        describe_significance=describe_significance,
        list_notes=list_notes,
        is_official_test_set=is_official_test_set,
        render_detection_gallery=render_detection_gallery,
        render_issue_gallery=render_issue_gallery,
    )


def _format_metric(value: float | None, sign: str = "") -> str:
    """Format to three decimals, or as a dash if undefined. `sign="+"` always shows the sign."""
    return "–" if value is None or np.isnan(value) else f"{value:{sign}z.3f}".replace("-", "−")


def _format_pr_curve(matching: Matching) -> str:
    """Format a precision-recall curve as SVG polyline points in a 100 × 100 plot."""
    recall, precision = compute_pr_curve(matching.true, matching.false, max(matching.objects, 1))
    if not len(recall):
        return ""
    indices = np.linspace(0, len(recall) - 1, min(len(recall), _MAX_CURVE_POINTS)).astype(int)
    return _format_svg_points(
        100 * np.hstack([0, recall[indices], recall[-1]]),
        np.hstack([precision[0], precision[indices], 0]),
    )


def _format_svg_points(x_coordinates: Array, fractions: Array) -> str:
    """Format SVG polyline points for a plot of height 100, where a fraction of 1 is the top."""
    points = zip(x_coordinates, fractions, strict=True)
    return " ".join(f"{x:.1f},{100 - 100 * fraction:.1f}" for x, fraction in points)
