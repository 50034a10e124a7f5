"""The detections of the previous round's model on the current test images, for a comparison.

The test images change between rounds, so the earlier metrics themselves would not be comparable.
"""

from pathlib import Path

import msgspec

from esslocal.boxes import Detections
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.lineage import Lineage
from esslocal.pipeline.localize import ModelFile, detect_cached, load_cached_model
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.rounds import list_scored_samples
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.workdir import ROUNDS_DIRECTORY
from esslocal.pipeline.workers import Workers
from esslocal.settings import Table
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import write_bytes

_RECORD_NAME = "previous round"
_RESULTS_FILE = f"{ROUNDS_DIRECTORY}/previous-detections.json"


class PreviousResults(msgspec.Struct):
    """The content of `_RESULTS_FILE`."""

    train_image_count: int
    image_ids: list[str]
    """The scored images that the previous model has not seen."""
    columns: tuple[list[str], list[float], list[list[float]], list[str]]
    """The arguments of `Detections.of`."""

    def get_detections(self) -> Detections:
        """Return the previous model's detections in `image_ids`."""
        return Detections.of(*self.columns)


def _get_inputs(plan: Plan) -> Table:
    return plan.get_report_inputs() | plan.work.state.rounds[-1].files


def _is_current(plan: Plan) -> bool:
    return not plan.work.get_stale_reason(_RECORD_NAME, _get_inputs(plan), verify_shards=False)


def update_previous_results(plan: Plan, workers: Workers) -> None:
    """Run the previous round's model, if there is one and its results are stale."""
    work = plan.work
    if not (work.state.rounds and plan.selection.scored_images) or _is_current(plan):
        return
    record, cache = work.state.rounds[-1], Cache(work.cache, workers)
    try:
        if name := work.find_modified_file(record):
            raise InputError(f"{work.path / name} is missing or edited")
        results = _detect_unseen_images(plan, work.path / next(iter(record.files)), cache)
    except InputError as error:
        log.info("no comparison with the previous round: %s", error)
        return
    write_bytes(work.register_output(_RESULTS_FILE), msgspec.json.encode(results))
    work.record_stage(_RECORD_NAME, _get_inputs(plan), cache.used_shards, [_RESULTS_FILE])


def _detect_unseen_images(plan: Plan, model_path: Path, cache: Cache) -> PreviousResults:
    model = load_cached_model(ModelFile.from_path(model_path, cache.workers.device))
    if not (lineage := Lineage.from_bytes(model.lineage, model_path)):
        raise InputError("its model is from an earlier release, which recorded no training images")
    if set(model.classes).isdisjoint(plan.selection.scored_classes):
        raise InputError("its model has none of these classes")
    samples = list_scored_samples(plan)
    is_seen = lineage.find_seen(samples, plan.train_samples)
    if not (ids := {sample.id for sample, seen in zip(samples, is_seen, strict=True) if not seen}):
        raise InputError("its model was trained on every test image")
    test_samples = [sample for sample in plan.test_samples if sample.id in ids]
    run = PipelineRun(model.config, model.classes, [], test_samples, cache)
    detections = detect_cached(model_path, run)
    columns = (
        detections.labels.tolist(),
        detections.scores.tolist(),
        detections.boxes.tolist(),
        detections.images.tolist(),
    )
    return PreviousResults(int(model.about["images"]), sorted(ids), columns)


def read_previous_results(plan: Plan) -> PreviousResults | None:
    """Read the results of `update_previous_results`. Returns None unless they are current."""
    if not (plan.work.state.rounds and _is_current(plan)):
        return None
    return msgspec.json.decode((plan.work.path / _RESULTS_FILE).read_bytes(), type=PreviousResults)
