"""The options that several commands share, and their common error reporting."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from esslocal.utils.arguments import check_device
from esslocal.utils.errors import InputError, format_count
from esslocal.workflows.output import OutputOptions

type Decorator = Callable[[Any], Any]

FILE_PATH = click.Path(path_type=Path, dir_okay=False)
DIRECTORY_PATH = click.Path(path_type=Path, file_okay=False)
ANY_PATH = click.Path(path_type=Path)
SHAPE_CHOICE = click.Choice(["box", "circle", "ellipse", "rotated", "mask"])


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator that is equivalent to stacking `decorators` in this order."""

    def decorator(command: Any) -> Any:
        for inner_decorator in reversed(decorators):
            command = inner_decorator(command)
        return command

    return decorator


def make_work_option(required: bool = True) -> Decorator:
    """Return the `--work` option, which is passed as `work_directory`."""
    return click.option(
        "--work",
        "work_directory",
        type=DIRECTORY_PATH,
        required=required,
        help="The run's work directory.",
    )


def make_min_score_option(help: str, default: float | None = None) -> Decorator:
    """Return a `--min-score` option that accepts infinities but not NaN."""
    return click.option("--min-score", type=float, default=default, callback=_reject_nan, help=help)


def _reject_nan(
    context: click.Context, option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and math.isnan(value):
        raise click.UsageError("--min-score must be a number; got nan")
    return value


def _validate_device(context: click.Context, option: click.Parameter, name: str) -> str:
    try:
        check_device(name)
    except InputError as error:
        raise click.BadParameter(str(error).removeprefix("device ")) from None
    return name


def _pass_workers(command: Callable[..., Any]) -> Callable[..., Any]:
    """Pass `workers` to the command instead of `jobs`, `scheduler` and `device`."""

    @functools.wraps(command)
    def wrapper(jobs: int | None, scheduler: str | None, device: str, **arguments: Any) -> Any:
        from esslocal.pipeline.workers import Workers

        return command(workers=Workers(jobs, scheduler, device), **arguments)

    return wrapper


set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a setting. The work directory saves the override.",
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), help="Worker processes.  [default: all cores]"
)
device_option = click.option(
    "--device",
    metavar="NAME",
    default="auto",
    callback=_validate_device,
    help="cpu, cuda, cuda:N or mps, for a method that can use a GPU.  [default: auto]",
)
empty_images_option = click.option(
    "--empty-images",
    type=click.Choice(["auto", "background", "unlabelled"]),
    default="auto",
    help="How to treat an image with no boxes, as the setting data.empty_images.",
)
add_class_option = click.option(
    "--add-class",
    "added_classes",
    multiple=True,
    metavar="NAME",
    help="Also draft this class in the labelled images that have no box of it.",
)
worker_options = combine_decorators(
    jobs_option,
    device_option,
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    _pass_workers,
)
stage_options = combine_decorators(set_option, worker_options)
output_options = combine_decorators(
    click.option(
        "--format",
        "output_format",
        type=click.Choice(
            ["csv", "json", "counts", "coco", "coco-dataset", "voc", "yolo", "labelme"]
        ),
        help="[default: by the suffix of -o, else csv]",
    ),
    click.option(
        "-o",
        "--output",
        "output_path",
        type=ANY_PATH,
        help="A file, or a directory for voc, yolo and labelme.  [default: standard output]",
    ),
    click.option(
        "--force", is_flag=True, help="Let -o replace a file that esslocal did not write."
    ),
    click.option(
        "--scores", "with_scores", is_flag=True, help="Append the score to each YOLO line."
    ),
)
protocol_option = click.option(
    "--protocol",
    type=click.Choice(["voc2006", "voc2007", "voc2010", "coco"]),
    help="How AP is computed.  [default: by the dataset's year]",
)
metric_options = combine_decorators(
    protocol_option,
    click.option(
        "--table",
        type=click.Choice(["ordinary", "voc"]),
        help="The metrics: AP50, COCO AP and F1 (ordinary), or AP, total recall and total "
        "precision (voc).  [default: voc on VOC]",
    ),
    click.option(
        "--format",
        "output_format",
        type=click.Choice(["text", "json", "markdown", "latex"]),
        default="text",
        help="The format of the table.",
    ),
    click.option("--json", "as_json", is_flag=True, help="The same as --format json."),
)


def resolve_output(
    output_format: str | None, path: Path | None, force: bool, with_scores: bool
) -> OutputOptions:
    """Combine the values of `output_options`, inferring a missing format from `path`."""
    default_format = "json" if path and path.suffix.lower() == ".json" else "csv"
    return OutputOptions(output_format or default_format, path, force, with_scores)


def report_skipped_files(errors: Sequence[str]) -> None:
    """Print the error message of each skipped file, and exit with status 1 if there is any."""
    for message in errors:
        click.echo(f"skipped {message}", err=True)
    if errors:
        raise click.ClickException(
            f"finished, but skipped {format_count(len(errors), 'unreadable file')}"
        )
