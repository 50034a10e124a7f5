"""The inputs of the evaluate stage: a run's results files, and the central-box baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.datasets.external_results import read_results
from esslocal.formats.model_npz import read_archive
from esslocal.formats.results.voc import format_classification_results, get_classification_file_name
from esslocal.images.decoding import read_image_size
from esslocal.images.value_range import Decoding, ExifMode
from esslocal.model import load_model
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.stage_inputs import STAGE_NAMES
from esslocal.pipeline.stages import require_current
from esslocal.pipeline.workdir import MODEL_FILE, RESULTS_DIRECTORY
from esslocal.scoring.baseline import central_boxes
from esslocal.scoring.classification import compute_image_scores
from esslocal.utils.errors import InputError
from esslocal.utils.files import write_bytes


def read_detections(plan: Plan) -> Detections:
    """Read the detections in a run's results files. Raise an `InputError` if a stage is stale."""
    # `extract` may be stale for the test images alone, which does not affect kept results.
    inputs = {stage: plan.get_stage_inputs(stage) for stage in ("train", "localize")}
    if any(plan.work.get_stale_reason(stage, inputs[stage], False) for stage in inputs):
        require_current(plan, STAGE_NAMES, verify_shards=False)
    paths = [plan.work.path / name for name in plan.work.state.stages["localize"].files]
    split, annotations = plan.selection.test_split or "", plan.selection.test_images
    return Detections.concatenate(
        read_results(path, split, plan.dataset, annotations)[0] for path in paths
    )


def read_scored_detections(plan: Plan) -> Detections:
    """Read a run's detections on its scored images. Raise an `InputError` if none is scored."""
    if not (scored_ids := {image.id for image in plan.selection.scored_images}):
        raise InputError(
            f"{plan.work.path}: no labelled test split to score; select one with --test-split"
        )
    detections = read_detections(plan)
    is_scored = np.array([image_id in scored_ids for image_id in detections.images], bool)
    return detections.select(is_scored)


class RunResults(NamedTuple):
    """A run's detections on its labelled test images, and those of the central-box baseline."""

    plan: Plan
    detections: Detections
    baseline: Detections

    @classmethod
    def from_plan(cls, plan: Plan) -> RunResults:
        """Read the results of `plan`. Raise an `InputError` if it has no labelled test split."""
        annotations, detections = plan.selection.scored_images, read_scored_detections(plan)
        baseline = compute_baseline(detections, annotations, plan.config.data.exif)
        return cls(plan, detections, baseline)


def compute_baseline(
    detections: Detections, annotations: Sequence[Annotation], exif: ExifMode
) -> Detections:
    """Return the central-box baseline of `detections`, reading the sizes of their images."""
    detected_ids, decoding = set(detections.images.tolist()), Decoding(exif=exif)
    sizes = {
        annotation.id: read_image_size(annotation.image, annotation.size, decoding)
        for annotation in annotations
        if annotation.image and annotation.id in detected_ids
    }
    return central_boxes(detections, sizes)


def write_classification_results(plan: Plan, detections: Detections) -> None:
    """Write a `comp1_cls_*` file per scored class, with a score for every scored image."""
    selection = plan.selection
    image_ids = [annotation.id for annotation in selection.scored_images]
    image_scores = compute_image_scores(
        detections, selection.scored_images, selection.scored_classes
    )
    for label, scores in image_scores.items():
        name = get_classification_file_name(selection.test_split or "", label)
        content = format_classification_results(image_ids, scores).encode()
        write_bytes(plan.work.register_output(f"{RESULTS_DIRECTORY}/{name}"), content)


def read_score_threshold(plan: Plan) -> float | None:
    """Return the `min_score` of the run's model, or None if it keeps every detection.

    The value is taken from the file's header if possible, since loading may import PyTorch.
    """
    header = read_archive(path := plan.work.path / MODEL_FILE)[0]
    if "min_score" in header:
        return None if header["min_score"] is None else float(header["min_score"])
    return load_model(path, "cpu").detector.min_score
