"""Pre-annotation of a dataset's unlabelled images with a model's detections."""

import random
from pathlib import Path

from esslocal.datasets.empty_images import describe_undecided
from esslocal.inference.drafts import Drafts
from esslocal.inference.thresholds import MinScore
from esslocal.pipeline.localize import ModelFile, Postprocessing, load_cached_model, localize_files
from esslocal.pipeline.workers import Workers
from esslocal.utils.errors import InputError, format_count, log


def prelabel_images(
    drafts: Drafts, model_path: Path, min_score: MinScore, next_count: int, workers: Workers
) -> tuple[list[Path], list[str]]:
    """Write the model's detections as drafts. `min_score` is as for `Model.localize`.

    Returns up to `next_count` of the drafted images to label next, and an error message for each
    unreadable image.
    """
    if any(entry.undecided for entry in drafts.source.entries):
        raise InputError(describe_undecided(drafts.source))
    model_file = ModelFile.from_path(model_path, workers.device)
    model, errors = load_cached_model(model_file), list[str]()
    postprocessing = Postprocessing(model.resolve_thresholds(min_score))
    results = localize_files(model_file, drafts.images, postprocessing, None, workers, errors)
    rows = ((result.image, result.size, result.detections) for result in results)
    drafted_images = drafts.write(rows, model.classes, model.about.get("category_ids", {}))
    if unreadable_files := drafts.unreadable_files:
        log.warning("not drafted, as these may be their labels: %s", ", ".join(unreadable_files))
    if not drafted_images:
        log.warning("nothing to draft: %s has no unlabelled image", drafts.root)
        return [], errors
    log.info("wrote %s drafts for %s", drafts.format, format_count(len(drafted_images), "image"))
    if next_count:
        log.info("label these next, a random sample of them:")
    # Uncertainty sampling did no better than a random sample: see docs/labelling.md.
    return random.Random(0).sample(drafted_images, min(next_count, len(drafted_images))), errors
