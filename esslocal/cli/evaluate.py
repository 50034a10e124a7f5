"""The `evaluate` and `report` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from esslocal.cli import options

if TYPE_CHECKING:
    from esslocal.pipeline.workers import Workers
    from esslocal.settings import EmptyImages


@click.command()
@options.make_work_option(required=False)
@click.option(
    "--task",
    type=click.Choice(["detection", "classification"]),
    default="detection",
    help="classification scores each image by its best detection, and prints AP and ROC AUC. "
    "With --work it also writes WORK/results/comp1_cls_* files.  [default: detection, if the "
    "test images have boxes]",
)
@click.option(
    "--dataset",
    "dataset_path",
    type=options.ANY_PATH,
    help="The ground truth for --model or --results.",
)
@click.option(
    "--split",
    help="The split of --dataset, or a file that lists its images. With --work, an earlier test "
    "split.  [default: test, else val]",
)
@click.option("--model", "model_path", type=options.FILE_PATH, help="A model.npz or ONNX file.")
@click.option(
    "--results",
    "results_path",
    type=options.ANY_PATH,
    help="A JSON, COCO or CSV file, or a directory of VOC results files or of one YOLO, VOC XML "
    "or labelme file per image.",
)
@click.option("--classes", metavar="A,B", help="With --model or --results, the classes to score.")
@click.option(
    "--category-shift",
    type=int,
    metavar="N",
    help="With --results, add N to COCO or YOLO category ids to get the dataset's.",
)
@options.make_min_score_option(
    "The score threshold for precision, recall and F1.  [default: the model's, else the best]"
)
@options.empty_images_option
@options.metric_options
@options.set_option
@options.worker_options
def evaluate(
    work_directory: Path | None,
    task: str,
    dataset_path: Path | None,
    split: str | None,
    model_path: Path | None,
    results_path: Path | None,
    classes: str | None,
    category_shift: int | None,
    min_score: float | None,
    empty_images: EmptyImages,
    protocol: str | None,
    table: str | None,
    output_format: str,
    as_json: bool,
    overrides: tuple[str, ...],
    workers: Workers,
) -> None:
    """Print AP and other metrics, for a run, a model or any detector's results.

    \b
    Examples:
      esslocal evaluate --work work/voc --protocol coco
      esslocal evaluate --work work/voc --task classification
      esslocal evaluate --model work/voc/model.npz --dataset photos/ --split all
      esslocal evaluate --dataset VOC2007/ --split val --results results/ --json
    """
    if task == "classification" and (protocol or table or min_score is not None):
        raise click.UsageError("--protocol, --table and --min-score need --task detection")
    if work_directory and empty_images != "auto":
        raise click.UsageError("--empty-images needs --dataset; a run has data.empty_images")
    from esslocal.workflows.evaluate import (
        MetricOptions,
        evaluate_external_results,
        evaluate_model,
        evaluate_work_directory,
    )

    metrics = MetricOptions("json" if as_json else output_format, protocol, table, min_score, task)
    class_names, errors = classes.split(",") if classes else [], list[str]()
    has_dataset_options = dataset_path or model_path or results_path or classes or category_shift
    has_run_options = work_directory or overrides
    if work_directory and not (has_dataset_options or (split and overrides)):
        metrics_text = evaluate_work_directory(work_directory, overrides, metrics, split)
    elif dataset_path and model_path and not (has_run_options or results_path or category_shift):
        metrics_text, errors = evaluate_model(
            model_path,
            dataset_path,
            metrics,
            workers,
            split=split,
            classes=class_names,
            empty_images=empty_images,
        )
    elif dataset_path and results_path and not (has_run_options or model_path):
        metrics_text = evaluate_external_results(
            results_path,
            dataset_path,
            metrics,
            split=split,
            classes=class_names,
            category_shift=category_shift,
            empty_images=empty_images,
        )
    else:
        raise click.UsageError("give either --work, or --dataset and one of --model and --results")
    click.echo(metrics_text)
    options.report_skipped_files(errors)


@click.command()
@click.option(
    "--work",
    "work_directories",
    type=options.DIRECTORY_PATH,
    multiple=True,
    required=True,
    help="A run's work directory. Repeat it to compare several runs.",
)
@click.argument("other_directories", metavar="[WORK]...", type=options.DIRECTORY_PATH, nargs=-1)
def report(work_directories: tuple[Path, ...], other_directories: tuple[Path, ...]) -> None:
    """Write one self-contained page, report.html, into the first work directory.

    \b
    Example:
      esslocal report --work work/classic --work work/deep
    """
    from esslocal.workflows.report import write_report

    click.echo(write_report(work_directories + other_directories))
