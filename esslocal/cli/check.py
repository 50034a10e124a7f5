"""The `check` command, which validates a dataset and can draw its annotations."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from esslocal.cli import options

if TYPE_CHECKING:
    from esslocal.images.value_range import ExifMode
    from esslocal.settings import EmptyImages


@click.command()
@click.argument("dataset", type=options.ANY_PATH)
@click.option(
    "--draw",
    "draw_directory",
    type=options.DIRECTORY_PATH,
    help="Also draw the annotations, into this directory.",
)
@click.option(
    "--exif",
    type=click.Choice(["auto", "upright", "stored"]),
    default="auto",
    help="Whether images with an EXIF orientation were annotated upright or as stored, as the "
    "setting data.exif.",
)
@options.empty_images_option
def check(
    dataset: Path, draw_directory: Path | None, exif: ExifMode, empty_images: EmptyImages
) -> None:
    """Show a dataset's format, its counts, and each problem with its file.

    \b
    Examples:
      esslocal check photos/
      esslocal check photos/ --draw labels/
    """
    from esslocal.datasets.validation import check_dataset

    report = check_dataset(dataset, exif, empty_images)
    click.echo(report.render_text())
    if draw_directory:
        from esslocal.report.annotated_images import write_annotation_images

        write_annotation_images(report.annotations, draw_directory, exif)
    if not report.ok:
        raise click.exceptions.Exit(1)
