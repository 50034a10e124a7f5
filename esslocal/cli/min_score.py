"""The `--min-score` option of the commands that take a threshold for each class."""

import math
from collections.abc import Iterator, Sequence

import click

_EXPECTED_FORM = "give a number, or CLASS=NUMBER, as in 0.3,cat=0.5"


def _parse_thresholds(
    context: click.Context, option: click.Parameter, values: Sequence[str]
) -> dict[str, float] | None:
    """Return the thresholds by class name, with `*` for a bare number; None if there is none."""
    thresholds: dict[str, float] = {}
    for name, threshold in (item for value in values for item in _split_items(value)):
        if name in thresholds:
            subject = "" if name == "*" else f" for {name!r}"
            raise click.UsageError(f"--min-score takes one value{subject}, but was given 2 times")
        thresholds[name] = threshold
    return thresholds or None


def _split_items(text: str) -> Iterator[tuple[str, float]]:
    """Yield the class name and threshold of each comma-separated item. A name may have commas."""
    name_parts, previous_number = list[str](), ""
    for part in text.split(","):
        name, separator, number = part.rpartition("=")
        try:
            threshold = float(number)
        except ValueError:
            name_parts.append(part)
            continue
        if previous_number.lstrip("+- ").isdecimal() and part.isdecimal():
            raise click.BadParameter(f"write the decimal point as a dot; got {text!r}")
        name = ",".join([*name_parts, name]).strip()
        if bool(name) != bool(separator) or any("=" in name_part for name_part in name_parts):
            raise click.BadParameter(f"{_EXPECTED_FORM}; got {text!r}")
        if math.isnan(threshold):
            raise click.UsageError("--min-score must be a number; got nan")
        yield name or "*", threshold
        name_parts, previous_number = [], number
    if any(name_parts) or not previous_number:
        raise click.BadParameter(f"{_EXPECTED_FORM}; got {text!r}")


min_score_option = click.option(
    "--min-score",
    metavar="[CLASS=]X",
    multiple=True,
    callback=_parse_thresholds,
    help="The score threshold of all classes or of one, as in 0.3,cat=0.5; -inf keeps all "
    "detections.  [default: the model's]",
)
