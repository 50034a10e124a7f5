"""Running the stages in order. A current stage is skipped, and a stale one logs the reason."""

import time
from collections.abc import Sequence

from esslocal import config as configs
from esslocal.model import load_model
from esslocal.pipeline import pruning, rounds
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.localize import localize_split
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.previous_round import update_previous_results
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.stage_inputs import STAGE_NAMES
from esslocal.pipeline.workdir import MODEL_FILE, REPORT_FILE
from esslocal.pipeline.workers import Workers
from esslocal.settings import as_table, select_settings
from esslocal.utils.errors import InputError, log


def get_stale_reasons(plan: Plan) -> dict[str, str | None]:
    """Return why each stage is stale, or None for a stage that is current."""
    return {stage: _get_stale_reason(plan, stage) for stage in STAGE_NAMES}


def _get_stale_reason(plan: Plan, stage: str, verify_shards: bool = True) -> str | None:
    inputs = plan.get_stage_inputs(stage)
    return plan.work.get_stale_reason(stage, inputs, verify_shards) if inputs else None


def require_current(plan: Plan, stages: Sequence[str], verify_shards: bool = True) -> None:
    """Raise an `InputError` if one of `stages` is stale; `verify_shards` checks the cache too."""
    for stage in stages:
        if reason := _get_stale_reason(plan, stage, verify_shards):
            raise InputError(
                f"{stage} is not current ({reason}); "
                f"run `esslocal {stage} --work {plan.work.path}` first, with any --set given here"
            )


def run_stages(plan: Plan, stages: Sequence[str], workers: Workers) -> list[str]:
    """Run those of the consecutive `stages` that are stale. All earlier stages must be current.

    Returns an error message for each image that was skipped as unreadable.
    """
    work = plan.work
    work.check_writable(MODEL_FILE)
    work.save()
    if "train" in stages or "localize" in stages:
        _update_inference_settings(plan)
    earlier_stages = STAGE_NAMES[: STAGE_NAMES.index(stages[0])]
    require_current(plan, earlier_stages, verify_shards=stages[0] != "localize")
    if work.state.options.initial_path and any(
        _get_stale_reason(plan, stage, verify_shards=False) for stage in stages
    ):
        rounds.prepare_requested_model(plan, "localize" in stages)
    pruning.register_work_directory(work)
    _delete_stale_report(plan)
    if "extract" in stages:
        for warning in plan.iter_warnings():
            log.warning("%s", warning)
    for stage in stages:
        if not plan.get_stage_inputs(stage):
            log.info("%s: nothing to do for the %s family", stage, plan.config.family)
            work.state.stages.pop(stage, None)
            work.save()
        elif reason := _get_stale_reason(plan, stage):
            log.info("%s: running, since %s", stage, reason)
            start_time, cache = time.perf_counter(), Cache(work.cache, workers)
            output_files = _run_stage(stage, plan, cache)
            work.record_stage(stage, plan.get_stage_inputs(stage), cache.used_shards, output_files)
            log.info("%s: done in %.1f s", stage, time.perf_counter() - start_time)
        else:
            log.info("%s: current", stage)
    if "localize" in stages:
        update_previous_results(plan, workers)
    return plan.get_read_errors()


def _delete_stale_report(plan: Plan) -> None:
    """Delete the HTML report if it describes other settings, images or annotations."""
    work = plan.work
    if REPORT_FILE not in work.state.owned_files:
        return
    inputs = plan.get_report_inputs()
    # Earlier releases kept no record for the report, which is then as old as the results.
    record = work.state.stages.get("report") or work.state.stages.get("localize")
    if not record or set(record.find_changes(inputs)) & set(record.inputs):
        work.delete_outputs(REPORT_FILE)
        log.info("%s: deleted as stale; `esslocal report` writes it again", work.path / REPORT_FILE)


def _run_stage(stage: str, plan: Plan, cache: Cache) -> list[str]:
    """Run one stage, and return its output files relative to the work directory."""
    classes = plan.selection.classes
    run = PipelineRun(plan.config, classes, plan.train_samples, plan.test_samples, cache)
    if stage == "localize":
        return localize_split(plan, run)
    try:
        run.validate_classes()
    except InputError as error:
        causes = [f"skipped {message}" for message in plan.get_read_errors()[:1]]
        raise InputError("; ".join([str(error), *causes])) from None
    if stage == "train":
        rounds.train_round(plan, run)
        return [MODEL_FILE]
    getattr(plan.family, stage)(plan.train_samples, plan.config, run)
    return []


def _update_inference_settings(plan: Plan) -> None:
    """Rewrite the model file without retraining, if only inference settings have changed."""
    work, inputs = plan.work, plan.get_stage_inputs("train")
    if (record := work.state.stages.get("train")) is None:
        return
    inference_settings = select_settings(inputs, plan.family.unlearned(plan.config))
    changed_keys = record.find_changes(inputs)
    if not changed_keys or not set(changed_keys) <= set(inference_settings):
        return
    if not work.get_stale_reason("train", record.inputs, verify_shards=False):
        model = load_model(work.path / MODEL_FILE, "cpu")
        table = configs.with_values(as_table(model.config), inference_settings)
        model.with_config(configs.from_table(table)).save(work.path / MODEL_FILE)
        work.record_stage("train", inputs, record.shards, [MODEL_FILE])
        log.info("train: the model keeps its weights, though %s changed", ", ".join(changed_keys))
