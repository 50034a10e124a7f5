"""Add ten images of `tune` to the thirty of `train`, and score the next round's model on `val`.

Each of SETS is in VOC layout, and `make fields` has trained its first model. The images are chosen
at random, by that model's uncertainty, or for diversity. Their ground truth is the added labels.
"""

import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

import esslocal
from esslocal.backbones import dinov2
from esslocal.backbones.pretrained import locate_pretrained
from esslocal.detectors.neural.augmentation import WHOLE_IMAGE, resize_region
from esslocal.images.decoding import read_image
from esslocal.utils.process import limit_threads
from esslocal.utils.text_tables import render_table
from scripts.experiments.fields import score_model

ADDED_IMAGE_COUNT = 10


def select_random(model, labelled, pool):
    return np.random.default_rng(0).permutation(len(pool))[:ADDED_IMAGE_COUNT]


def select_uncertain(model, labelled, pool):
    """Select the images with the highest sum of p(1 - p) over their detections."""
    scores = [detections.scores for detections in model.localize_each(pool, -np.inf)]
    return np.argsort([-(values @ (1 - values)) for values in scores])[:ADDED_IMAGE_COUNT]


def select_diverse(model, labelled, pool):
    """Repeatedly select the image whose mean DINOv2 feature is farthest from all labelled ones."""
    transformer = dinov2.load_pretrained(locate_pretrained("facebook/dinov2-small"))
    images = [
        resize_region(read_image(annotation.image)[0], WHOLE_IMAGE, (224, 224))
        for annotation in [*pool, *labelled]
    ]
    with torch.inference_mode():
        features = transformer(torch.from_numpy(np.stack(images))).mean((2, 3))
    distances = torch.cdist(features[: len(pool)], features).numpy()
    indices = list(range(len(pool), len(images)))
    for _ in range(ADDED_IMAGE_COUNT):
        indices.append(int(distances[:, indices].min(axis=1).argmax()))
    return indices[-ADDED_IMAGE_COUNT:]


ROUND_VARIANTS = {
    "anew": (select_random, False),
    "random": (select_random, True),
    "uncertainty": (select_uncertain, True),
    "diversity": (select_diverse, True),
}
"""Each variant's choice of images, and whether its training starts from the first model."""


def run_round(dataset, config, model_path, variant):
    """Return AP50, COCO AP and the CPU minutes of training."""
    select_images, is_warm_start = ROUND_VARIANTS[variant]
    labelled, pool = (esslocal.load_dataset(dataset, split) for split in ("train", "tune"))
    added = pool[select_images(esslocal.load_model(model_path), labelled, pool)]
    images = replace(added, annotations=[*labelled, *added])
    start = time.process_time()
    init = model_path if is_warm_start else None
    model = esslocal.train(images, config=config, jobs=1, init=init)
    minutes = (time.process_time() - start) / 60
    return *score_model(model, dataset, "val"), minutes


@click.command(help=__doc__)
@click.argument("sets", type=click.Path(path_type=Path, exists=True), nargs=-1, required=True)
@click.option("--work", default="work/fields", type=click.Path(path_type=Path))
@click.option("--config", default="deep", show_default=True)
@click.option("--only", "variants", type=click.Choice(ROUND_VARIANTS), multiple=True)
def main(sets, work, config, variants):
    rows = []
    with limit_threads(1):
        for dataset in sets:
            model_path = work / config / dataset.name / "model.npz"
            for variant in variants or ROUND_VARIANTS:
                rows.append(
                    [dataset.name, variant, *run_round(dataset, config, model_path, variant)]
                )
                click.echo(rows[-1], err=True)
    click.echo(render_table(["set", "round", "AP50", "COCO AP", "CPU minutes"], rows, "markdown"))


if __name__ == "__main__":
    main()
