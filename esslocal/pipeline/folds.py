"""Training the models of a cross-validation, one per fold."""

from collections.abc import Iterator
from pathlib import Path

from esslocal.pipeline.cache import Cache
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.rounds import load_requested_model
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.workdir import FOLDS_DIRECTORY
from esslocal.utils.errors import InputError, log


def train_fold_models(plan: Plan, cache: Cache) -> Iterator[tuple[Path, PipelineRun]]:
    """Train a model without each fold. Yield its file, and a run that tests on that fold.

    None starts from a previous round's weights, which have seen the folds.
    """
    selection, fold_count = plan.selection, plan.work.state.options.fold_count or 0
    fold_by_image, initial = selection.fold_by_image, load_requested_model(plan)
    for fold in range(fold_count):
        title = f"fold {fold + 1} of {fold_count}"
        samples = plan.build_train_samples(selection.classes, fold)
        present = {index for sample in samples for index in sample.image_labels.tolist()}
        classes = [label for index, label in enumerate(selection.classes) if index in present]
        if not classes:
            raise InputError(f"{title} has every object, so none is left to train on; label more")
        if absent := [label for label in selection.classes if label not in classes]:
            log.warning(
                "%s has every example, so they count as missed: %s", title, ", ".join(absent)
            )
            samples = plan.build_train_samples(classes, fold)
        test_samples = [sample for sample in plan.test_samples if fold_by_image[sample.id] == fold]
        log.info("%s: %d training and %d test images", title, len(samples), len(test_samples))
        run = PipelineRun(plan.config, classes, samples, test_samples, cache)
        metadata = {
            "split": f"{selection.train_split}, without {title}",
            "category_ids": plan.category_ids,
        }
        path = plan.work.register_output(f"{FOLDS_DIRECTORY}/model-{fold + 1}.npz")
        try:
            run.train_model(metadata, initial).save(path)
        except InputError as error:
            raise InputError(f"{title}: {error}") from None
        yield path, run
