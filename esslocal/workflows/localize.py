"""Inference on images and videos with a saved model, and visualization of the detections."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from esslocal.boxes import Annotation, Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.drafts.output_guard import check_results_output
from esslocal.formats.results.writer import PER_IMAGE_SUFFIXES, DetectionWriter, open_writer
from esslocal.formats.search_inputs.maps import read_map
from esslocal.images.discovery import find_media
from esslocal.images.stacks import read_stack_frames
from esslocal.images.video import Frame, open_video_writer, read_frames
from esslocal.inference.thresholds import ClassNames, MinScore, apply_thresholds, select_classes
from esslocal.pipeline.auto_export import choose_fastest_file
from esslocal.pipeline.evaluate import read_detections
from esslocal.pipeline.localize import ModelFile, Postprocessing, load_cached_model, localize_files
from esslocal.pipeline.plan import Plan, open_plan
from esslocal.pipeline.stages import run_stages
from esslocal.pipeline.videos import localize_frames
from esslocal.pipeline.workdir import MODEL_FILE
from esslocal.pipeline.workers import Workers
from esslocal.report.annotated_images import render_prediction_images
from esslocal.report.overlay import draw_boxes
from esslocal.utils.errors import format_count, log
from esslocal.utils.file_names import UniquePathAllocator
from esslocal.utils.files import write_bytes
from esslocal.utils.overwrite import check_output
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Size
from esslocal.workflows.output import OutputOptions


class DrawOptions(NamedTuple):
    """Where visualizations are written. Existing files are never replaced."""

    directory: Path
    with_evidence: bool = False
    """Whether to also visualize the evidence for the class of each still image's best box."""


def localize_test_split(
    work_directory: Path,
    overrides: Sequence[str],
    workers: Workers,
    drawing: DrawOptions | None = None,
    min_score: MinScore = None,
    classes: ClassNames = None,
) -> list[str]:
    """Run the localize stage with the setting `overrides`, and optionally draw its results.

    `min_score` and `classes` are as for `Model.localize`, but apply only to the visualizations.
    Returns an error message for each image that was skipped as unreadable.
    """
    with open_plan(work_directory, overrides) as plan:
        errors = run_stages(plan, ["localize"], workers)
        if drawing:
            _draw_test_split(plan, drawing, min_score, classes, workers)
    return errors


def localize_media(
    model_path: Path,
    input_paths: Sequence[Path],
    output: OutputOptions,
    workers: Workers,
    *,
    drawing: DrawOptions | None = None,
    min_score: MinScore = None,
    classes: ClassNames = None,
    shape: str | Path | None = None,
    dataset_path: Path | None = None,
    frame_stride: int = 1,
) -> list[str]:
    """Write a model's detections in images and videos, and return a message per unreadable file.

    Parameters
    ----------
    input_paths
        Image files, video files and directories of them. Still images are processed first, then
        the stacks, whose pages are frames, and then the videos.
    min_score, classes
        As for `Model.localize`.
    shape
        The shape to fit to each detection: its name, or the path of a 2-D `.npy` mask.
    dataset_path
        A COCO dataset whose image ids the `coco` format uses.
    frame_stride
        The interval between the video frames that are processed.
    """
    mask_path = shape if isinstance(shape, Path) else None
    shape_or_mask = read_map(shape) if isinstance(shape, Path) else shape
    model_file = ModelFile.from_path(model_path, workers.device)
    model = load_cached_model(model_file)
    postprocessing = Postprocessing(model.resolve_thresholds(min_score, classes), shape_or_mask)
    selected_classes = select_classes(model.classes, classes)
    images, stacks, videos = find_media(input_paths)
    if output.path and output.format_name not in PER_IMAGE_SUFFIXES:
        inputs = filter(None, (model_path, dataset_path, mask_path, *images, *stacks, *videos))
        check_output(output.path, output.force, inputs)
    category_ids = model.about.get("category_ids", {})
    has_only_boxes = not (stacks or videos or output.with_scores) and shape is None
    if output.path and has_only_boxes and _is_beside_images(output, images):
        writer = _open_draft_writer(output.path, output.format_name, selected_classes, category_ids)
    else:
        check_results_output(output.path, output.format_name, images + stacks)
        writer = open_writer(
            output.format_name,
            output.path,
            # The other formats number the classes, which must not depend on the selection.
            selected_classes if output.format_name == "counts" else model.classes,
            category_ids,
            open_dataset(dataset_path).image_ids if dataset_path else None,
            output.force,
            output.with_scores,
            bool(stacks or videos),
            shape is not None,
        )
    allocator = UniquePathAllocator(drawing.directory) if drawing else None
    visualize = (
        partial(render_prediction_images, evidence=drawing.with_evidence) if drawing else None
    )
    errors: list[str] = []
    with writer as write:
        model_file = choose_fastest_file(model_file, images, videos, frame_stride)
        results = localize_files(model_file, images, postprocessing, visualize, workers, errors)
        for result in results:
            write(result.image, result.size, result.detections)
            if allocator:
                _save_visualizations(allocator, result.image, result.visualizations)
        localize = partial(_localize_sequence, model_file, postprocessing, write, workers)
        for path in stacks:
            frames = read_stack_frames(path, frame_stride, model.decoding)
            save_page = partial(_save_page, allocator, path) if allocator else None
            errors += localize(path, frames, nullcontext(save_page))
        for path in videos:
            frames = read_frames(path, frame_stride, model.decoding)
            draw_path = allocator.allocate_path(path.stem, ".mp4") if allocator else None
            frame_writer = open_video_writer(draw_path) if draw_path else nullcontext()
            errors += localize(path, frames, frame_writer)
    return errors


def _is_beside_images(output: OutputOptions, images: Sequence[Path]) -> bool:
    """Return whether `output` is one file per image, in the directory that holds all `images`."""
    if output.path is None or output.format_name not in PER_IMAGE_SUFFIXES:
        return False
    directories = {image.parent for image in images}
    return {directory.resolve() for directory in directories} == {output.path.resolve()}


@contextmanager
def _open_draft_writer(
    directory: Path, format_name: str, classes: Sequence[str], category_ids: Mapping[str, int]
) -> Iterator[DetectionWriter]:
    """Yield a writer whose files are drafts, since they would otherwise be read as labels."""
    from esslocal.inference.drafts import write_drafts

    results: list[tuple[Path, Size, Detections]] = []

    def collect_result(
        image: Path, size: Size, detections: Detections, frame: object = None
    ) -> None:
        results.append((image, size, detections))

    yield collect_result
    drafted = write_drafts(directory, results, classes, format_name, category_ids)
    log.warning(
        "-o %s holds the images, so the results are drafts, as from `esslocal prelabel`: %s "
        "written; %s labelled already and left unchanged",
        directory,
        format_count(len(drafted), "draft"),
        format_count(len(results) - len(drafted), "image"),
    )


def _localize_sequence(
    model_file: ModelFile,
    postprocessing: Postprocessing,
    write: DetectionWriter,
    workers: Workers,
    path: Path,
    frames: Iterator[Frame],
    frame_writer: AbstractContextManager[Callable[[Frame], None] | None],
) -> list[str]:
    """Write the detections in the `frames` of `path`, and return any decoding error's message."""
    errors: list[str] = []
    results = localize_frames(model_file, frames, postprocessing, workers, errors)
    with frame_writer as write_frame:
        for frame, detections in show_progress(f"frames of {path.name}", results):
            height, width = frame.rgb.shape[:2]
            write(path, (width, height), detections, frame[:2])
            if write_frame:
                write_frame(frame._replace(rgb=draw_boxes(frame.rgb, detections)))
    return errors


def _save_page(allocator: UniquePathAllocator, stack: Path, page: Frame) -> None:
    Image.fromarray(page.rgb).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    _save_visualizations(allocator, stack, {f"_{page.number:06}": jpeg.getvalue()})


def _draw_test_split(
    plan: Plan, drawing: DrawOptions, min_score: MinScore, classes: ClassNames, workers: Workers
) -> None:
    """Draw the detections and ground truth of each test image that has a detection."""
    model_file = ModelFile.from_path(plan.work.path / MODEL_FILE, workers.device)
    allocator = UniquePathAllocator(drawing.directory)
    thresholds = load_cached_model(model_file).resolve_thresholds(min_score, classes)
    detections_by_image = apply_thresholds(read_detections(plan), thresholds).group_by_image()
    items = [
        (annotation.image, detections_by_image[annotation.id], annotation)
        for annotation in plan.selection.test_images
        if annotation.image and annotation.id in detections_by_image
    ]
    render = partial(_render_test_image, model_file, drawing.with_evidence)
    rendered = workers.map_items("draw", render, items)
    for (image, *_), visualizations in zip(items, rendered, strict=True):
        _save_visualizations(allocator, image, visualizations)


def _render_test_image(
    model_file: ModelFile, with_evidence: bool, item: tuple[Path, Detections, Annotation]
) -> dict[str, bytes]:
    image, detections, ground_truth = item
    model = load_cached_model(model_file)
    return render_prediction_images(model, image, detections, with_evidence, ground_truth)


def _save_visualizations(
    allocator: UniquePathAllocator, image: Path, visualizations: dict[str, bytes]
) -> None:
    for stem_suffix, content in visualizations.items():
        write_bytes(allocator.allocate_path(image.stem + stem_suffix, ".jpg"), content)
