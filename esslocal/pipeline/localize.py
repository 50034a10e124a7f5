"""The localize stage, which runs the model on the test split, and inference on any image files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.formats.results.voc import format_results, get_detection_file_name
from esslocal.images.decoding import read_image_size
from esslocal.inference.batches import detect_samples
from esslocal.inference.thresholds import MinScore
from esslocal.model import Model, load_model
from esslocal.pipeline.folds import train_fold_models
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.split_results import delete_stale_results
from esslocal.pipeline.workdir import MODEL_FILE, RESULTS_DIRECTORY
from esslocal.pipeline.workers import Workers
from esslocal.samples import ImageSource, Sample
from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest, write_bytes
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Array, Arrays, Size

Visualizer = Callable[[Model, Path, Detections], dict[str, bytes]]
"""Renders an image's detections as JPEG files, keyed by a suffix for the file's stem."""


class ImageResult(NamedTuple):
    """The output of inference on one image file."""

    image: Path
    size: Size
    detections: Detections
    visualizations: dict[str, bytes]


class Postprocessing(NamedTuple):
    """The score threshold and shape fitting to apply to an image's raw detections."""

    min_score: MinScore
    """As for `Model.localize`."""
    shape: str | Array | None = None
    """A shape's name or a 2-D mask, as for `Model.with_shapes`. None fits no shape."""

    def apply_to(self, detections: Detections, model: Model, image: ImageSource) -> Detections:
        """Filter the detections of `model` in `image` by score, and fit their shapes."""
        kept = model.filter_by_score(detections, self.min_score)
        return kept if self.shape is None else model.with_shapes(image, kept, self.shape)


class ModelFile(NamedTuple):
    """A picklable reference to a saved model, which each worker loads once."""

    path: Path
    stat_signature: tuple[int, int]
    device: str

    @classmethod
    def from_path(cls, path: Path, device: str = "auto") -> ModelFile:
        """Refer to the current version of the file at `path`, to be loaded on `device`."""
        stat = path.stat()
        return cls(path.resolve(), (stat.st_size, stat.st_mtime_ns), device)


@lru_cache(maxsize=1)
def load_cached_model(model_file: ModelFile) -> Model:
    """Load the model once per process. Raise an `InputError` if its file has changed."""
    model = load_model(model_file.path, model_file.device)
    if ModelFile.from_path(model_file.path, model_file.device) != model_file:
        raise InputError(f"{model_file.path}: changed during the run; run the command again")
    return model


def localize_split(plan: Plan, run: PipelineRun) -> list[str]:
    """Write a VOC results file per class, and return their paths relative to the work directory.

    Under cross-validation, each image's detections come from the model of its fold.
    """
    work, split = plan.work, plan.selection.test_split
    delete_stale_results(work, plan.get_stage_inputs("localize"))
    if not split:
        return []
    if plan.selection.fold_by_image:
        tables = [detect_cached(*fold) for fold in train_fold_models(plan, run.cache)]
    else:
        tables = [detect_cached(work.path / MODEL_FILE, run)]
    detections, names = Detections.concatenate(tables), []
    for label in plan.selection.classes:
        text = format_results(detections.select(detections.labels == label))
        names.append(f"{RESULTS_DIRECTORY}/{get_detection_file_name(split, label)}")
        write_bytes(work.register_output(names[-1]), text.encode())
    return names


def detect_cached(model_path: Path, run: PipelineRun) -> Detections:
    """Return the detections of the model at `model_path` in `run.testing`, through the cache."""
    model_file = ModelFile.from_path(model_path, run.device)
    model = load_cached_model(model_file)
    samples = [replace(sample, decoding=model.decoding) for sample in run.testing]
    samples = list(model.detector.prepare(samples, run))
    compute, key = partial(_compute_detection_rows, model_file), compute_file_digest(model_path)
    loaders = run.per_image("localize", samples, compute, key, model.detector.threaded)
    rows_per_image = [np.array(load()["rows"]) for load in loaders]
    sample_ids = np.array([sample.id for sample in samples], object)
    image_ids = np.repeat(sample_ids, [*map(len, rows_per_image)])
    rows = np.vstack([np.empty((0, 6)), *rows_per_image])
    labels = np.array(model.classes, object)[rows[:, 0].astype(int)]
    return Detections.of(labels, rows[:, 1], rows[:, 2:], image_ids)


def _compute_detection_rows(model_file: ModelFile, samples: Sequence[Sample]) -> Iterator[Arrays]:
    """Yield each image's detections as an (n, 6) array of class index, score and box."""
    model = load_cached_model(model_file)
    for _, detections in detect_samples(model.detector, samples):
        class_indices = [model.classes.index(label) for label in detections.labels]
        yield {"rows": np.column_stack([class_indices, detections.scores, detections.boxes])}


def localize_files(
    model_file: ModelFile,
    images: Sequence[Path],
    postprocessing: Postprocessing,
    visualize: Visualizer | None,
    workers: Workers,
    errors: list[str],
) -> Iterator[ImageResult]:
    """Yield the result of each readable image, in order, as soon as it is available.

    The error message of each unreadable image is appended to `errors`.
    """
    localize = partial(_localize_batch, model_file, postprocessing, visualize, Path.cwd())
    return _map_images(localize, images, model_file, workers, errors)


def localize_annotations(
    model_file: ModelFile, annotations: Sequence[Annotation], workers: Workers, errors: list[str]
) -> Detections:
    """Return all detections in the images of `annotations`, under their ids, as a run finds them.

    The error message of each missing or unreadable image is appended to `errors`.
    """
    localize = partial(_localize_annotation_batch, model_file)
    return Detections.concatenate(_map_images(localize, annotations, model_file, workers, errors))


def _map_images[Item, Result](
    localize: Callable[[Sequence[Item]], Iterator[Result | str]],
    items: Sequence[Item],
    model_file: ModelFile,
    workers: Workers,
    errors: list[str],
) -> Iterator[Result]:
    """Run `localize` in threads or in workers, as the model prefers; messages go to `errors`."""

    def iter_results() -> Iterator[Result | str]:
        if load_cached_model(model_file).detector.threaded:
            with workers.use_all_threads():
                yield from show_progress("localize", localize(items), len(items))
        else:
            yield from workers.map_batches("localize", localize, items)

    for result in iter_results():
        if isinstance(result, str):
            errors.append(result)
        else:
            yield result


def _localize_annotation_batch(
    model_file: ModelFile, annotations: Sequence[Annotation]
) -> Iterator[Detections | str]:
    """Yield the detections in the readable images, then the error messages of the others."""
    model, errors = load_cached_model(model_file), []

    def decode_images() -> Iterator[Sample]:
        for annotation in annotations:
            try:
                if annotation.image is None:
                    raise InputError(f"{annotation.id}: has an annotation but no image file")
                size = read_image_size(annotation.image, annotation.size, model.decoding, True)
                sample = Sample(annotation.id, annotation.image, "", size, decoding=model.decoding)
                yield sample.decode_image(model.detector.longest)
            except InputError as error:
                errors.append(str(error))

    for sample, detections in detect_samples(model.detector, decode_images()):
        yield detections.with_image_id(sample.id)
    yield from errors


def _localize_batch(
    model_file: ModelFile,
    postprocessing: Postprocessing,
    visualize: Visualizer | None,
    base_directory: Path,
    images: Sequence[Path],
) -> Iterator[ImageResult | str]:
    """Yield the results of the readable images, then the error messages of the others.

    Relative paths are resolved against `base_directory`, as a worker may have another directory.
    """
    model, errors = load_cached_model(model_file), []

    def decode_images() -> Iterator[Sample]:
        for image in images:
            try:
                sample = Sample.from_image(base_directory / image, model.decoding)
                yield replace(sample.decode_image(model.detector.longest), id=str(image))
            except InputError as error:
                errors.append(str(error))

    for sample, raw_detections in detect_samples(model.detector, decode_images()):
        path = base_directory / sample.id
        detections = postprocessing.apply_to(raw_detections, model, path)
        visualizations = visualize(model, path, detections) if visualize else {}
        yield ImageResult(Path(sample.id), sample.size, detections, visualizations)
    yield from errors
