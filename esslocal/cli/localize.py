"""The `localize` command, for a run's test split or for any images and videos."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from esslocal.cli import options
from esslocal.cli.min_score import min_score_option

if TYPE_CHECKING:
    from esslocal.pipeline.workers import Workers


def _split_classes(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[str] | None:
    if text is None:
        return None
    if not (names := [name for name in map(str.strip, text.split(",")) if name]):
        raise click.BadParameter(f"must name at least one class; got {text!r}")
    return names


@click.command()
@click.argument("images", type=options.ANY_PATH, nargs=-1)
@options.make_work_option(required=False)
@click.option(
    "--model",
    "model_path",
    type=options.FILE_PATH,
    help="The model to run on IMAGES, which are images, videos or directories.",
)
@click.option(
    "--classifier",
    "classifier_name",
    metavar="NAME",
    help="Instead of --model: an image classifier on the Hugging Face Hub or in a directory, such "
    "as timm/resnet18.a1_in1k.",
)
@click.option(
    "--classes", metavar="A,B", callback=_split_classes, help="Report only these classes."
)
@options.output_options
@min_score_option
@click.option(
    "--shape", type=options.SHAPE_CHOICE, default="box", help="Also fit this shape to each object."
)
@click.option(
    "--mask",
    "mask_path",
    type=options.FILE_PATH,
    help="For --shape mask: a 2-D .npy array that is non-zero inside the shape.",
)
@click.option(
    "--draw",
    "draw_directory",
    type=options.DIRECTORY_PATH,
    help="Also draw the detections, into this directory.",
)
@click.option(
    "--evidence",
    "with_evidence",
    is_flag=True,
    help="With --draw, also show the positive and negative evidence for the best box's class.",
)
@click.option(
    "--dataset",
    "dataset_path",
    type=options.ANY_PATH,
    help="A COCO dataset whose image ids --format coco should use.",
)
@click.option(
    "--every",
    "frame_stride",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Process every Nth frame of a video, or page of a stack.",
)
@options.stage_options
def localize(
    images: tuple[Path, ...],
    work_directory: Path | None,
    model_path: Path | None,
    classifier_name: str | None,
    classes: list[str] | None,
    output_format: str | None,
    output_path: Path | None,
    force: bool,
    with_scores: bool,
    min_score: dict[str, float] | None,
    shape: str,
    mask_path: Path | None,
    draw_directory: Path | None,
    with_evidence: bool,
    dataset_path: Path | None,
    frame_stride: int,
    overrides: tuple[str, ...],
    workers: Workers,
) -> None:
    """Detect objects in a run's test split, into WORK/results, or in any images or videos.

    \b
    Examples:
      esslocal localize --work work/voc
      esslocal localize --model work/voc/model.npz new/ --draw drawn/ -o boxes.csv
      esslocal localize --model work/voc/model.npz clip.mp4 --every 5 --draw drawn/
      esslocal localize --model work/cells/model.npz slides/ --shape circle -o cells.json
      esslocal localize --model work/voc/model.npz new/ --classes cat,dog --min-score cat=0.6
      esslocal localize --classifier timm/resnet18.a1_in1k photos/ --classes tabby
    """
    if with_evidence and not draw_directory:
        raise click.UsageError("--evidence needs --draw")
    if (shape == "mask") != bool(mask_path):
        raise click.UsageError("--shape mask and --mask must be given together")
    if classifier_name and (model_path or work_directory):
        raise click.UsageError("give only one of --classifier, --model and --work")
    from esslocal.formats.results.writer import FORMATS_WITH_SHAPES
    from esslocal.workflows.localize import DrawOptions, localize_media, localize_test_split

    drawing = DrawOptions(draw_directory, with_evidence) if draw_directory else None
    has_shape = shape != "box"
    needs_model = any((model_path, images, output_format, output_path, dataset_path, has_shape))
    needs_model |= bool(min_score or classes) and not drawing
    if work_directory and not needs_model:
        errors = localize_test_split(
            work_directory, overrides, workers, drawing, min_score, classes
        )
    elif (model_path or classifier_name) and images and not (work_directory or overrides):
        output = options.resolve_output(output_format, output_path, force, with_scores)
        if has_shape and output.format_name not in FORMATS_WITH_SHAPES:
            raise click.UsageError(
                f"--format {output.format_name} cannot store shapes; use "
                f"{', '.join(FORMATS_WITH_SHAPES)}"
            )
        with ExitStack() as stack:
            if classifier_name:
                from esslocal.workflows.classifier import open_classifier_file

                classifier_file = open_classifier_file(classifier_name, classes, workers.device)
                model_path = stack.enter_context(classifier_file)
            assert model_path
            errors = localize_media(
                model_path,
                images,
                output,
                workers,
                drawing=drawing,
                min_score=min_score,
                classes=classes,
                shape=(mask_path or shape) if has_shape else None,
                dataset_path=dataset_path,
                frame_stride=frame_stride,
            )
    else:
        raise click.UsageError(
            "give either --work, or --model and some images; output options need --model, and so "
            "do --classes and --min-score without --draw"
        )
    options.report_skipped_files(errors)
