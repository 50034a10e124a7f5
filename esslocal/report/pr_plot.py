"""A figure of precision-recall curves, with a panel per class and a curve per method."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from esslocal.report.fonts import get_font
from esslocal.report.scored_run import RECALL_LEVELS
from esslocal.utils.errors import InputError
from esslocal.utils.files import write_atomically
from esslocal.utils.overwrite import check_output, guard_output
from esslocal.utils.text_tables import format_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from esslocal.report.comparison import Comparison

_METADATA_BY_SUFFIX: dict[str, dict[str, None]] = {
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
    ".png": {},
}
"""Without a date, equal comparisons give identical files."""
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.linewidth": 0.5,
    "lines.linewidth": 1,
    "pdf.fonttype": 42,  # TrueType, since many publishers reject Type 3 fonts.
    "svg.hashsalt": "esslocal",
    "text.parse_math": False,
    "text.usetex": False,
}
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000"
"""The Okabe-Ito palette without yellow, which suits colour-blind readers."""
_LINE_STYLES = "-", "--", "-.", ":"
_TEXT_WIDTH_INCHES = 7.0
_MAX_PANEL_INCHES = 3.3
_LEGEND_CHARACTER_INCHES = 0.062
_LEGEND_LINE_INCHES = 0.15
_PNG_DPI = 300


def check_plot_path(path: Path, force: bool = False) -> None:
    """Raise an `InputError` if `path` has an unsupported suffix, or is a user's file."""
    if path.suffix.lower() not in _METADATA_BY_SUFFIX:
        raise InputError(f"{path}: a plot's suffix must be one of {', '.join(_METADATA_BY_SUFFIX)}")
    check_output(path, force)


def save_pr_plot(comparison: Comparison, path: Path, force: bool = False) -> None:
    """Write the figure to a PDF, SVG or PNG file. `force` allows replacing any file."""
    import matplotlib

    check_plot_path(path, force)
    suffix = path.suffix.lower()
    texts = [*comparison.classes, *(method.name for method in comparison.methods)]
    with matplotlib.rc_context(_STYLE | {"font.family": _list_font_families(texts)}):
        figure, metadata = _draw_figure(comparison), _METADATA_BY_SUFFIX[suffix]
        with guard_output(path, force), write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=suffix[1:], dpi=_PNG_DPI, metadata=metadata)


def _list_font_families(texts: list[str]) -> list[str]:
    """List matplotlib's own font, then the system fonts that non-ASCII `texts` may need."""
    from matplotlib.font_manager import fontManager

    families = {get_font(text, 10).getname()[0] for text in texts if not text.isascii()}
    return ["DejaVu Sans", *sorted(set(fontManager.get_font_names()) & families)]


def _draw_figure(comparison: Comparison) -> Figure:
    """Draw each method's mean curve, with a band from its lowest run to its highest."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    methods = comparison.methods
    labels = [
        label
        for label in comparison.classes
        if any(len(method.get_precisions(label)) for method in methods)
    ]
    if not labels:
        raise InputError("no class has a test object, so there is no curve to plot")
    row_count = math.ceil(len(labels) / max(5, math.isqrt(len(labels))))
    column_count = math.ceil(len(labels) / row_count)
    panel_inches = min(_TEXT_WIDTH_INCHES / min(column_count, 5), _MAX_PANEL_INCHES)
    width = panel_inches * column_count

    max_characters = int(width / _LEGEND_CHARACTER_INCHES) - 8
    names = [
        textwrap.wrap(
            format_cell(f"{method.name} (AP {format_cell(method.ap.mean)})"), max_characters
        )
        for method in methods
    ]
    longest_line = max(len(line) for lines in names for line in lines)
    legend_column_count = min(max(max_characters // (longest_line + 6), 1), len(methods))
    legend_line_count = math.ceil(len(methods) / legend_column_count) * max(map(len, names))
    height = panel_inches * row_count + _LEGEND_LINE_INCHES * legend_line_count + 0.2

    figure = Figure((width, height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": _COLOURS[index % len(_COLOURS)], "ls": _LINE_STYLES[index % len(_LINE_STYLES)]}
        for index in range(len(methods))
    ]
    for index, label in enumerate(labels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for method, style in zip(methods, styles, strict=True):
            if len(precisions := method.get_precisions(label)):
                axes.plot(RECALL_LEVELS, precisions.mean(axis=0), **style)
            if len(precisions) > 1:
                band = precisions.min(axis=0), precisions.max(axis=0)
                axes.fill_between(RECALL_LEVELS, *band, color=style["color"], alpha=0.12, lw=0)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        axes.set_title(textwrap.fill(format_cell(label), int(14 * panel_inches)))
        axes.grid(alpha=0.3, linewidth=0.4)
        is_left, is_bottom = index % column_count == 0, index + column_count >= len(labels)
        axes.set(xlabel="recall" * is_bottom, ylabel="precision" * is_left)
        axes.tick_params(labelleft=is_left, labelbottom=is_bottom, length=2, width=0.5)
    figure.legend(
        [Line2D([], [], **style) for style in styles],
        ["\n".join(lines) for lines in names],
        loc="outside lower center",
        ncols=legend_column_count,
        frameon=False,
    )
    return figure
