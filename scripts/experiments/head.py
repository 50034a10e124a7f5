"""Ablate the RoI head of `deep`, on finished runs such as those of `make fields`.

The network is not retrained; parts of its output are replaced.
"""

import math
from collections import defaultdict
from pathlib import Path
from unittest import mock

import click
import torch

import esslocal
from esslocal.detectors.neural import network as neural
from esslocal.detectors.neural.heads import ROI_SCALE
from esslocal.pipeline.plan import load_saved_plan
from esslocal.scoring.evaluate import evaluate
from esslocal.utils.text_tables import render_table

COMPUTE_PRESENCE_FACTORS = neural.compute_presence_factors


def make_proposal_maps(map_logits):
    """Return score maps whose best box is the dense head's proposal."""
    offsets = (torch.arange(cells := map_logits.shape[-1]) + 0.5) / cells - 0.5
    profile = 0.5 - ROI_SCALE * offsets.abs()
    return torch.minimum(profile, profile[:, None]).expand_as(map_logits)


HEAD_VARIANTS = {
    "The dense head alone": (
        1,
        lambda logits, map_logits: (logits * 0 + 20, make_proposal_maps(map_logits)),
        0,
    ),
    "+ the RoI head's scores": (
        1,
        lambda logits, map_logits: (logits, make_proposal_maps(map_logits)),
        0,
    ),
    "+ the exact search for the box": (1, lambda *output: output, 0),
    "+ three passes": (3, lambda *output: output, 0),
    "+ class presence": (3, lambda *output: output, 1),
}
"""The RoI pass count, a transform of the RoI head's output, and the presence factor's exponent."""


def cache_features(features, cache):
    """Wrap the feature extractor, so that it runs once per tile."""

    def compute_cached_features(images, *arguments):
        if (key := images.numpy().tobytes()) not in cache:
            cache[key] = features(images, *arguments)
        return cache[key]

    return compute_cached_features


def evaluate_variants(work):
    """Return AP50 and COCO AP for each of `HEAD_VARIANTS`."""
    model, ground_truth = (
        esslocal.load_model(work / "model.npz", "cpu"),
        load_saved_plan(work).selection.scored_images,
    )
    network, detections_by_variant, cache = model.detector.engine.network, defaultdict(list), {}
    network.run_transformer = cache_features(network.run_transformer, cache)
    for annotation in ground_truth:
        cache.clear()
        for name, (network.passes, transform, power) in HEAD_VARIANTS.items():
            with (
                network.roi_head.register_forward_hook(lambda _, __, out, f=transform: f(*out)),
                mock.patch.object(
                    neural,
                    "compute_presence_factors",
                    lambda *arguments, n=power: COMPUTE_PRESENCE_FACTORS(*arguments) ** n,
                ),
            ):
                detections_by_variant[name].append(
                    model.localize(annotation.image, -math.inf).with_image_id(annotation.id)
                )
    return [
        [
            evaluate(
                esslocal.Detections.concatenate(detections), ground_truth, model.classes, protocol
            ).mean.ap
            for protocol in ("voc2010", "coco")
        ]
        for detections in detections_by_variant.values()
    ]


@click.command(help=__doc__)
@click.argument("works", type=click.Path(path_type=Path, exists=True), nargs=-1, required=True)
def main(works):
    columns = [
        ["{:.3f} / {:.3f}".format(*pair) for pair in evaluate_variants(work)] for work in works
    ]
    rows = [list(row) for row in zip(HEAD_VARIANTS, *columns, strict=True)]
    click.echo(render_table(["AP50 / COCO AP", *(work.name for work in works)], rows, "markdown"))


if __name__ == "__main__":
    main()
