"""The `prelabel` command, which writes or accepts drafts (pre-annotations) of unlabelled images."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from esslocal.cli import options
from esslocal.cli.min_score import min_score_option
from esslocal.utils.errors import format_count, log

if TYPE_CHECKING:
    from esslocal.pipeline.workers import Workers
    from esslocal.settings import EmptyImages

DRAFT_FORMATS = ("voc", "yolo", "labelme", "coco", "cvat", "label-studio", "csv")


@click.command()
@click.argument("directory", type=options.ANY_PATH)
@click.argument("images", type=options.FILE_PATH, nargs=-1)
@click.option(
    "--model", "model_path", type=options.FILE_PATH, help="The model that drafts the labels."
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(DRAFT_FORMATS),
    help="[default: that of the existing labels, else voc]",
)
@min_score_option
@click.option(
    "--next",
    "next_count",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="The number of images to list for labelling next.",
)
@click.option(
    "--accept",
    is_flag=True,
    help="Accept the drafts of IMAGES, or all drafts in DIRECTORY, as correct without edits.",
)
@options.add_class_option
@options.empty_images_option
@options.worker_options
def prelabel(
    directory: Path,
    images: tuple[Path, ...],
    model_path: Path | None,
    format_name: str | None,
    min_score: dict[str, float] | None,
    next_count: int,
    accept: bool,
    added_classes: tuple[str, ...],
    empty_images: EmptyImages,
    workers: Workers,
) -> None:
    """Draft labels for a directory's unlabelled images, to correct in your labelling tool.

    A draft is a pre-annotation. It counts as a label once you have edited or accepted it. Your own
    boxes are never changed. Prints the images to label next.

    \b
    Examples:
      esslocal prelabel photos/ --model work/photos/model.npz
      esslocal prelabel photos/ --model work/photos/model.npz --add-class wasp
      esslocal prelabel photos/ --accept photos/0042.jpg
    """
    if accept == bool(model_path) or (images and not accept):
        raise click.UsageError("give either --model, or --accept and optionally some images")
    if accept and added_classes:
        raise click.UsageError("--add-class needs --model")
    from esslocal.inference.drafts import Drafts

    drafts = Drafts(directory, format_name, empty_images)
    if not model_path:
        log.info("accepted %s", format_count(drafts.accept(images or None), "draft"))
        return
    from esslocal.workflows.prelabel import prelabel_images

    drafts.add_classes(added_classes)
    next_images, errors = prelabel_images(drafts, model_path, min_score, next_count, workers)
    for image in next_images:
        click.echo(image)
    options.report_skipped_files(errors)
