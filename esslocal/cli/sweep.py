"""The `sweep` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from esslocal.cli.compare import ComparisonOutput, comparison_options
from esslocal.cli.stages import run_options
from esslocal.utils.errors import format_count

if TYPE_CHECKING:
    from esslocal.pipeline.workers import Workers


@click.command()
@click.option(
    "--grid",
    "grid_arguments",
    metavar="KEY=V1,V2",
    multiple=True,
    help="The values of a setting. Repeat it to run every combination of several settings.",
)
@click.option(
    "--seeds", type=click.IntRange(min=1), help="The number of seeds per setting.  [default: 1]"
)
@click.option(
    "--val-split",
    help="The split to choose on.  [default: val, else a holdout of the training split]",
)
@click.option(
    "--folds",
    type=click.IntRange(min=0),
    metavar="K",
    help="Choose by K-fold cross-validation instead; 0 turns it off.",
)
@run_options
@comparison_options
def sweep(
    work_directory: Path, grid_arguments: tuple[str, ...], workers: Workers, **arguments: Any
) -> None:
    """Run a grid of settings and seeds on one cache, and compare them on the validation split.

    The same command resumes an interrupted sweep, and more values or seeds extend it. With
    --test-split, the chosen setting alone is then scored on that split.

    \b
    Examples:
      esslocal sweep VOC2007/ --work work/study --config paper --grid localizer.C=10,100 --seeds 3
      esslocal sweep --work work/study --test-split test
    """
    from esslocal.pipeline.grid import parse_grid
    from esslocal.workflows.sweep import sweep

    output, grid = ComparisonOutput(arguments), parse_grid(grid_arguments)
    comparison = sweep(work=work_directory, grid=grid, **workers._asdict(), **arguments)
    output.write_comparison(comparison)
    if comparison.errors:
        summary = f"finished with {format_count(len(comparison.errors), 'error')}:"
        raise click.ClickException("\n  ".join([summary, *comparison.errors]))
