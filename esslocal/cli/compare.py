"""The `compare` command, and the output options that it shares with `sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from esslocal.cli import options

if TYPE_CHECKING:
    from esslocal.report.comparison import Comparison

comparison_options = options.combine_decorators(
    options.protocol_option,
    click.option(
        "--table",
        type=click.Choice(["ordinary", "voc", "all"]),
        help="Add COCO AP, precision, recall and F1 (ordinary); total recall, total precision "
        "and the central box's AP (voc); or all of them.",
    ),
    click.option("--per-class", is_flag=True, help="Add a column for each class's AP."),
    click.option(
        "--format",
        "output_format",
        type=click.Choice(["text", "json", "csv", "markdown", "latex"]),
        default="text",
        help="The format of the table.",
    ),
    click.option("--json", "as_json", is_flag=True, help="The same as --format json."),
    click.option(
        "--plot",
        "plot_path",
        type=options.FILE_PATH,
        help="Write each class's precision-recall curves to this PDF, SVG or PNG file.",
    ),
    click.option(
        "--force", is_flag=True, help="Let --plot replace a file that esslocal did not write."
    ),
)


class ComparisonOutput:
    """The output options of `comparison_options`, which are validated before any work."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Remove the output options from a command's `arguments`."""
        from esslocal.report.pr_plot import check_plot_path

        output_format = arguments.pop("output_format")
        self._format = "json" if arguments.pop("as_json") else output_format
        self._per_class, self._force = arguments.pop("per_class"), arguments.pop("force")
        self._plot_path: Path | None = arguments.pop("plot_path")
        if self._plot_path:
            check_plot_path(self._plot_path, self._force)

    def write_comparison(self, comparison: Comparison) -> None:
        """Print the table, and write the plot if one was requested."""
        click.echo(comparison.to_text(self._format, self._per_class))
        if self._plot_path:
            comparison.save_plot(self._plot_path, self._force)


@click.command()
@click.argument(
    "sources", metavar="WORK_OR_RESULTS...", type=options.ANY_PATH, nargs=-1, required=True
)
@click.option(
    "--name",
    "names",
    metavar="NAME",
    multiple=True,
    help="Name the rows: once for each source, in order. Sources with one name are one method.",
)
@click.option(
    "--dataset",
    type=options.ANY_PATH,
    help="The ground truth for results files.  [default: the first run's]",
)
@click.option("--split", help="The split of --dataset.  [default: the first run's, test or val]")
@click.option("--classes", metavar="A,B", help="The classes to score.  [default: each source's]")
@comparison_options
def compare(classes: str | None, **arguments: Any) -> None:
    """Compare runs, sweeps and any detector's results, with a row per method.

    Runs that differ only in their seed are one method. Each row has its gain over the first, with
    a 95% interval that covers both seeds and test images.

    \b
    Examples:
      esslocal compare work/study --format latex --plot curves.pdf
      esslocal compare work/classic work/deep theirs.json
    """
    from esslocal.workflows.compare import compare

    output = ComparisonOutput(arguments)
    class_names = [name.strip() for name in (classes or "").split(",") if name.strip()]
    output.write_comparison(compare(classes=class_names, **arguments))
