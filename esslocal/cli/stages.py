"""The training commands: `extract`, `codebook`, `train`, and `run` for all five stages."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from esslocal.cli import options
from esslocal.utils.errors import log

if TYPE_CHECKING:
    from esslocal.pipeline.workers import Workers


def _parse_class_names(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def _list_config_completions(
    context: click.Context, option: click.Parameter, prefix: str
) -> list[str]:
    from esslocal.config import list_config_names

    return [name for name in list_config_names() if name.startswith(prefix)]


_init_option = click.option(
    "--init",
    metavar="MODEL|auto|none",
    help="Start training from the weights of this model.npz, whose settings are then the default "
    "config. `auto` starts from the run's previous model if labels were only added; `none` always "
    "trains anew.  [default: auto]",
)
run_options = options.combine_decorators(
    click.argument("dataset", type=options.ANY_PATH, required=False),
    options.make_work_option(),
    click.option(
        "--config",
        metavar="NAME|FILE",
        shell_complete=_list_config_completions,
        help="See `esslocal configs`.  [default: weak for image-level labels; else deep if "
        "that extra is installed, else classic]",
    ),
    click.option("--train-split", help="The split, or a file that lists images, to train on."),
    click.option("--test-split", help="The split or list file to localize in and score, or none."),
    click.option(
        "--classes",
        metavar="A,B",
        callback=_parse_class_names,
        help="[default: all in the training split]",
    ),
    click.option(
        "--cache",
        type=options.DIRECTORY_PATH,
        help="A directory of features and codebooks to share between runs.",
    ),
    _init_option,
    options.stage_options,
)


def _run_stage(stage: str, work_directory: Path, workers: Workers, **plan_options: Any) -> None:
    from esslocal.pipeline.plan import open_plan
    from esslocal.pipeline.stages import run_stages

    with open_plan(work_directory, **plan_options) as plan:
        errors = run_stages(plan, [stage], workers)
    options.report_skipped_files(errors)


@click.command()
@run_options
def extract(**arguments: Any) -> None:
    """Extract the features of every image of a dataset.

    DATASET is labelled as VOC, COCO, YOLO, labelme, CVAT, Label Studio or CSV, or has
    image-level labels. The work directory saves its path and all the options for the later stages.

    \b
    Example:
      esslocal extract VOC2007/ --work work/voc --config paper --classes cat,dog
    """
    _run_stage("extract", **arguments)


@click.command()
@options.make_work_option()
@options.stage_options
def codebook(**arguments: Any) -> None:
    """Learn the visual words, and encode the training images.

    \b
    Example:
      esslocal codebook --work work/voc --set features.surf.words=100
    """
    _run_stage("codebook", **arguments)


@click.command()
@options.make_work_option()
@_init_option
@options.stage_options
def train(**arguments: Any) -> None:
    """Train the detector, and write it to WORK/model.npz.

    \b
    Example:
      esslocal train --work work/voc --set localizer.C=100
    """
    _run_stage("train", **arguments)


@click.command()
@run_options
@click.option(
    "--folds",
    "fold_count",
    type=click.IntRange(min=0),
    metavar="K",
    help="Cross-validate in K folds, on --train-split or else on every image outside the split "
    "test. 0 ends cross-validation.",
)
@options.metric_options
def run(
    work_directory: Path,
    workers: Workers,
    protocol: str | None,
    table: str | None,
    output_format: str,
    as_json: bool,
    **plan_options: Any,
) -> None:
    """Run all five stages, skipping those that are current.

    \b
    Examples:
      esslocal run photos/ --work work/photos --config deep
      esslocal run VOC2007/ --work work/voc --config paper --test-split val
      esslocal run photos/ --work work/folds --folds 5
      esslocal run more-photos/ --work work/more --init work/photos/model.npz
    """
    if plan_options["fold_count"] and (plan_options["test_split"] or "none").lower() != "none":
        raise click.UsageError("--folds replaces --test-split; give only one of them")
    if plan_options["fold_count"] == 1:
        raise click.UsageError("--folds must be at least 2, or 0 to end cross-validation; got 1")
    from esslocal.pipeline.plan import open_plan
    from esslocal.pipeline.stage_inputs import STAGE_NAMES
    from esslocal.pipeline.stages import run_stages
    from esslocal.pipeline.workdir import MODEL_FILE
    from esslocal.workflows.evaluate import MetricOptions, evaluate_run

    metrics = MetricOptions("json" if as_json else output_format, protocol, table)
    with open_plan(work_directory, **plan_options) as plan:
        errors = run_stages(plan, STAGE_NAMES, workers)
        if plan.selection.scored_images:
            click.echo(evaluate_run(plan, metrics))
        else:
            log.info("nothing to score; the model is %s", work_directory / MODEL_FILE)
    options.report_skipped_files(errors)
