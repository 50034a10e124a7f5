"""Tables as aligned text, Markdown or LaTeX."""

import re
import unicodedata
from collections.abc import Callable, Sequence

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row terminator, LaTeX would parse these two as its options.
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
}
_ESCAPE_BY_FORMAT: dict[str, Callable[[str], str]] = {
    "text": str,
    "markdown": lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text),
    "latex": lambda text: "".join(_LATEX_ESCAPES.get(character, character) for character in text),
}


def render_table(
    header: Sequence[object], rows: Sequence[Sequence[object]], table_format: str = "text"
) -> str:
    """Return a table in `table_format` (text, markdown or latex), with no trailing newline."""
    cells = [
        [_ESCAPE_BY_FORMAT[table_format](format_cell(value)) for value in row]
        for row in (header, *rows)
    ]
    widths = [max(3, *map(_get_display_width, column)) for column in zip(*cells, strict=True)]
    header_cells, *body = (
        [_pad_cell(cell, widths[column], align_left=column == 0) for column, cell in enumerate(row)]
        for row in cells
    )
    if table_format == "markdown":
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header_cells, rule, *body))
    if table_format == "latex":
        header_line, *body_lines = (" & ".join(row) + r" \\" for row in (header_cells, *body))
        begin = rf"\begin{{tabular}}{{l{'r' * (len(header_cells) - 1)}}}"
        return "\n".join(
            [begin, r"\hline", header_line, r"\hline", *body_lines, r"\hline", r"\end{tabular}"]
        )
    return "\n".join("  ".join(row).rstrip() for row in (header_cells, *body))


def format_comment(text: str, table_format: str) -> str:
    """Format one line of `text` that accompanies a table. In LaTeX it is a comment."""
    line = format_cell(text)
    return f"% {line}" if table_format == "latex" else _ESCAPE_BY_FORMAT[table_format](line)


def format_cell(value: object) -> str:
    """Format `value` without control characters: a float to three decimals, None as a dash."""
    text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _pad_cell(text: str, width: int, align_left: bool) -> str:
    padding = " " * (width - _get_display_width(text))
    return text + padding if align_left else padding + text
