"""Labelling rounds: choosing the weights that training starts from, and keeping earlier models."""

from pathlib import Path

from esslocal.pipeline.initial_model import InitialModelFile, load_initial_model
from esslocal.pipeline.lineage import Lineage, hash_labels
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.stage_inputs import INITIAL_MODEL_KEY
from esslocal.pipeline.workdir import MODEL_FILE, ROUNDS_DIRECTORY, StageRecord
from esslocal.samples import Sample
from esslocal.settings import Table, exclude_settings, select_settings
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.files import compute_file_digest, write_bytes

_DATA_PATTERN = "the *"
"""Matches the stage inputs that are not settings."""


def train_round(plan: Plan, run: PipelineRun) -> None:
    """Write the model file. A model of other data or initial weights is kept as a round."""
    work, state = plan.work, plan.work.state
    finished_round = _find_finished_round(plan)
    previous_round = finished_round or (state.rounds[-1] if state.rounds else None)
    kept_name = f"{ROUNDS_DIRECTORY}/model-{len(state.rounds) + 1}.npz"
    if finished_round:
        work.check_writable(kept_name)
    initial = previous_round and _load_previous_round(plan, previous_round)
    metadata = {"split": plan.selection.train_split, "category_ids": plan.category_ids}
    model = run.train_model(metadata, initial or load_requested_model(plan))
    if finished_round:
        write_bytes(work.register_output(kept_name), (work.path / MODEL_FILE).read_bytes())
        files = {kept_name: finished_round.files[MODEL_FILE]}
        state.rounds.append(StageRecord(finished_round.inputs, files=files))
        work.save()
        log.info("train: the previous model is kept as %s", work.path / kept_name)
    model.save(work.register_output(MODEL_FILE))
    state.warm_start_key = None
    if previous_round and initial:
        state.warm_start_key = compute_key(_select_data_inputs(previous_round.inputs))


def _select_data_inputs(inputs: Table) -> Table:
    return select_settings(inputs, [_DATA_PATTERN])


def _find_finished_round(plan: Plan) -> StageRecord | None:
    """Return the record of the model file, if it is intact, of another round and not yet kept."""
    state = plan.work.state
    if not state.options.keeps_rounds or not (record := state.stages.get("train")):
        return None
    if _select_data_inputs(record.inputs) == _select_data_inputs(plan.get_stage_inputs("train")):
        return None
    if state.rounds and record.files[MODEL_FILE] in state.rounds[-1].files.values():
        return None
    return None if plan.work.find_modified_file(record) else record


def _load_previous_round(plan: Plan, record: StageRecord) -> InitialModelFile | None:
    """Return the model of `record` if training can start from it, and otherwise log the reason."""
    if not plan.family.supports_warm_start:
        return None
    options, (name,) = plan.work.state.options, record.files
    try:
        if not (reason := _describe_changed_settings(plan, record)):
            initial = load_initial_model(plan.work.path / name, plan.config, "the previous model")
            if not (reason := _describe_changed_data(plan, initial.lineage)):
                log.info("train: starting from the previous weights; --init none trains anew")
                return initial
    except InputError as error:
        reason = str(error)
    action = f"starting from {options.initial_path}" if options.initial_path else "training anew"
    log.info("train: %s, since %s", action, reason)
    return None


def _describe_changed_settings(plan: Plan, record: StageRecord) -> str | None:
    """Return what other than the data prevents a warm start from the model of `record`."""
    if plan.work.state.options.trains_anew:
        return "the work directory has --init none; --init auto restores warm starts"
    changes = dict.fromkeys(record.find_changes(plan.get_stage_inputs("train")), True)
    ignored = [_DATA_PATTERN, *plan.family.unlearned(plan.config)]
    if INITIAL_MODEL_KEY in changes:
        return "--init changed"
    if changed_settings := exclude_settings(changes, ignored):
        return f"{', '.join(changed_settings)} changed"
    name = plan.work.find_modified_file(record)
    return name and f"{name} is missing or edited"


def _describe_changed_data(plan: Plan, lineage: Lineage) -> str | None:
    """Return why the weights of `lineage` do not suit the data; None if labels were only added."""
    if seen_clause := _describe_seen_test_images(plan, lineage):
        return f"the previous weights were trained on {seen_clause}"
    previous, current = (
        lineage.label_hashes,
        hash_labels(plan.train_samples, plan.selection.classes),
    )
    if removed_count := len(previous.keys() - current.keys()):
        image_count = format_count(removed_count, "image")
        return f"the training split lacks {image_count} that the previous model was trained on"
    edited_ids = [
        sample.id
        for sample in plan.train_samples
        if set(previous.get(sample.digest, ())).difference(current[sample.digest])
    ]
    if edited_ids:
        image_count = format_count(len(edited_ids), "image")
        return f"labels were removed or changed in {image_count}, such as {edited_ids[0]}"
    return "no label was added" if current == previous else None


def list_scored_samples(plan: Plan) -> list[Sample]:
    """List the readable scored images, with the boxes by which a copy is recognized."""
    annotations = {image.id: image for image in plan.selection.scored_images}
    return [
        sample.with_annotation(annotations[sample.id], plan.selection.classes, 0)
        for sample in plan.test_samples
        if sample.id in annotations
    ]


def _describe_seen_test_images(plan: Plan, lineage: Lineage) -> str | None:
    samples = list_scored_samples(plan)
    if not (is_seen := lineage.find_seen(samples, plan.train_samples)).any():
        return None
    image_count = format_count(int(is_seen.sum()), "test image")
    return f"{image_count}, such as {samples[int(is_seen.argmax())].id}"


def _get_copy_name(plan: Plan) -> str:
    return f"{ROUNDS_DIRECTORY}/initial-{plan.work.state.options.initial_digest}.npz"


def _locate_requested_model(plan: Plan) -> Path:
    options = plan.work.state.options
    for path in (plan.work.path / _get_copy_name(plan), Path(options.initial_path or "")):
        if path.is_file() and compute_file_digest(path) == options.initial_digest:
            return path
    raise InputError(
        f"{options.initial_path}: missing, or changed since --init named it; pass --init again, "
        "with a model or `auto`"
    )


def load_requested_model(plan: Plan) -> InitialModelFile | None:
    """Load the model of `--init`, if there is one."""
    name = plan.work.state.options.initial_path
    return load_initial_model(_locate_requested_model(plan), plan.config, name) if name else None


def prepare_requested_model(plan: Plan, is_scored: bool) -> None:
    """Validate the model of `--init`, and copy it so that later commands do not need its file.

    If the run `is_scored`, weights that have seen a test image raise an `InputError` too.
    """
    work, options = plan.work, plan.work.state.options
    initial = load_requested_model(plan)
    if initial and is_scored and (clause := _describe_seen_test_images(plan, initial.lineage)):
        raise InputError(
            f"{options.initial_path} was trained on {clause}, so the metrics would be too high; "
            "pass another --test-split, --test-split none or --init none"
        )
    path, copy_name = _locate_requested_model(plan), _get_copy_name(plan)
    if options.keeps_rounds and path != work.path / copy_name:
        write_bytes(work.register_output(copy_name), path.read_bytes())
