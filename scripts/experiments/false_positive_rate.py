"""Simulate groups of runs of one detector, and count how often `compare` calls them different.

Each image has one object and one detection. Its quality is the sum of normal effects of the image,
of the run's seed and of both. The detection is correct if that is positive.
"""

import click
import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.report.comparison import Comparison
from esslocal.report.scored_run import score_run
from esslocal.scoring.curves import compute_average_precisions
from esslocal.scoring.significance import MeanApSamples, compute_difference
from esslocal.utils.text_tables import render_table

IMAGE_COUNT = 60
GT_BOXES = np.array([[0.0, 0, 10, 10]])
RUN_COUNTS = (1, 3), (2, 2), (3, 3), (5, 5)
SEED_STDS = 0, 0.3, 1
INTERACTION_STD = 0.5


def simulate_trial(rng, seed_std):
    """Return whether the gain is significant on a new test set, for each pair of `RUN_COUNTS`."""
    image_ids = [str(index) for index in range(IMAGE_COUNT)]
    annotations = [Annotation(id, ("object",), GT_BOXES, np.zeros(1, bool)) for id in image_ids]
    image_effects = rng.normal(size=IMAGE_COUNT)

    def simulate_run(name):
        qualities = rng.normal(image_effects + rng.normal(0, seed_std), INTERACTION_STD)
        boxes = GT_BOXES + 20 * (qualities < 0)[:, None]
        detections = Detections.of("object", rng.normal(qualities), boxes, image_ids)
        run = score_run(name, name, detections, annotations, ["object"], "voc2010")
        run.has_explicit_name = True
        return run

    first, second = ([simulate_run(name) for _ in range(np.max(RUN_COUNTS))] for name in "ab")
    return [
        Comparison(first[:first_count] + second[:second_count]).methods[1].difference.is_significant
        for first_count, second_count in RUN_COUNTS
    ]


def compute_upper_bounds(trial_count):
    """Return the rate for each of `RUN_COUNTS` at the largest seed effect, with no image margin.

    That margin only widens an interval. Without its bootstrap, far more trials are affordable.
    """
    rng, max_count = np.random.default_rng(1), np.max(RUN_COUNTS)
    image_effects = rng.normal(size=(trial_count, 1, IMAGE_COUNT))
    seed_effects = rng.normal(0, max(SEED_STDS), (trial_count, 2 * max_count, 1))
    qualities = rng.normal(image_effects + seed_effects, INTERACTION_STD)
    is_correct = np.take_along_axis(qualities >= 0, np.argsort(-rng.normal(qualities)), -1)
    trial_aps = compute_average_precisions(is_correct, ~is_correct, IMAGE_COUNT, "voc2010")

    def is_significant(aps, first_count, second_count):
        groups = aps[:first_count], aps[max_count : max_count + second_count]
        samples = (MeanApSamples(group, group[:, None]) for group in groups)
        return compute_difference(*samples, object_count=np.inf).is_significant

    return [np.mean([is_significant(aps, *counts) for aps in trial_aps]) for counts in RUN_COUNTS]


@click.command(help=__doc__)
@click.option("--trials", default=500)
def main(trials):
    rng, rows = np.random.default_rng(0), []
    for seed_std in SEED_STDS:
        rates = np.mean([simulate_trial(rng, seed_std) for _ in range(trials)], axis=0)
        rows.append([f"{seed_std:g}", *(f"{rate:.1%}" for rate in rates)])
    bounds = compute_upper_bounds(40 * trials)
    rows.append([f"{max(SEED_STDS):g}, seed margin only", *(f"{rate:.1%}" for rate in bounds)])
    header = ["Seed effect", *(f"{first} and {second} runs" for first, second in RUN_COUNTS)]
    click.echo(render_table(header, rows, "markdown"))


if __name__ == "__main__":
    main()
