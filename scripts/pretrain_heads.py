"""Pretrain the heads of a config on composites of the images in PHOTOGRAPHS, with no labels.

The result replaces the weights in the package. PHOTOGRAPHS must have no image of any benchmark.
"""

from pathlib import Path
from unittest import mock

import click

import esslocal
from esslocal.backbones import convnet
from esslocal.detectors.neural import pretrained_heads, validation
from scripts.composites import write_composites

COMPOSITE_COUNT = 1200
COMMON_SETTINGS = {"training.pretrained": False, "data.mirror": True, "data.turn": False}
SETTINGS_BY_CONFIG = {
    "deep": {
        "features.dino.tuned": 0,
        "data.longest": 448,
        "training.steps": 2800,
        "training.replays": 5,
    },
    "fast": {"data.longest": 384, "training.steps": 3200},
}


@click.command(help=__doc__)
@click.argument("photographs", type=click.Path(path_type=Path, exists=True, file_okay=False))
@click.option("--config", type=click.Choice(SETTINGS_BY_CONFIG), required=True)
@click.option("--work", default="work/heads", type=click.Path(path_type=Path))
@click.option("--jobs", default=1, show_default=True)
def main(photographs, config, work, jobs):
    dataset = work / "composites"
    if not dataset.exists():
        paths = sorted(photographs.glob("*.jp*g", case_sensitive=False))
        write_composites(paths, dataset, COMPOSITE_COUNT)
    # The backbones stay frozen, because the heads must fit their published weights.
    with (
        mock.patch.object(convnet, "_FROZEN_STAGE_INDEX", -1),
        mock.patch.object(validation, "_MAX_VALIDATION_IMAGES", 20),
    ):
        settings = COMMON_SETTINGS | SETTINGS_BY_CONFIG[config]
        model = esslocal.train(dataset, config=config, settings=settings, jobs=jobs, split="all")
    click.echo(pretrained_heads.save_weights(model.detector.engine.network, model.config))


if __name__ == "__main__":
    main()
