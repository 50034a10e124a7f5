"""Mean AP on the VOC2007 benchmark against the number of labelled images, with a plot.

A draw samples that many `train` images that contain each class, with all their objects.
"""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

from esslocal.datasets.dataset import open_dataset
from scripts.runs import VOC2006_CLASSES, run_esslocal

# (config, classes, images per class or None for all, draws)
EXPERIMENT_SPECS = [
    ("deep", VOC2006_CLASSES, 3, 1),
    ("deep", VOC2006_CLASSES, 10, 3),
    ("deep", VOC2006_CLASSES, None, 1),
    ("classic", "car", 50, 1),
    ("classic", VOC2006_CLASSES, None, 1),
]


def write_training_list(annotations, classes, count, seed, path):
    """List `count` random images of each class in the file `path`, and return the list's length."""
    rng, selected_ids = np.random.default_rng(seed), set()
    for label in classes.split(","):
        positive_ids = [
            annotation.id
            for annotation in annotations
            if label in np.array(annotation.labels)[~annotation.difficult]
        ]
        selected_ids.update(rng.permutation(positive_ids)[:count])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(sorted(selected_ids)))
    return len(selected_ids)


def plot_ap_curves(points_by_series, path):
    """Plot each series of (image count, AP) points."""
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in points_by_series.items():
        axes.semilogx(*np.transpose(points), "o-", label=name)
    axes.set(xlabel="Labelled images", ylabel="AP on VOC2007 val", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--voc", type=click.Path(path_type=Path, exists=True), required=True)
@click.option("--work", default="work", type=click.Path(path_type=Path))
@click.option("--config", "only", help="Run one config alone.")
def main(voc, work, only):
    annotations = open_dataset(voc).read("train")
    sources_by_classes, points_by_series = defaultdict(list), defaultdict(list)
    for config, classes, count, draw_count in EXPERIMENT_SPECS:
        series = f"{config}, {classes if ',' not in classes else 'ten classes'}"
        for seed in range(draw_count) if only in (None, config) else ():
            directory = work / "few-shot" / f"{Path(config).stem}-{count or 'all'}-{seed}"
            split, image_count = "train", len(annotations)
            if count:
                split = directory / "draw.txt"
                image_count = write_training_list(annotations, classes, count, seed, split)
            (method,) = run_esslocal(
                *("sweep", voc, "--work", directory, "--cache", work / "cache", "--json"),
                *("--config", config, "--classes", classes, "--train-split", split),
                quiet=False,
            ).parsed_output
            points_by_series[series].append((image_count, method["mean_ap"]))
            # The draws share a name, so they are the runs of one row.
            name = f"{config}, {f'{count} per class' if count else 'all images'}"
            sources_by_classes[classes] += [directory, "--name", name]
    for classes, sources in sources_by_classes.items():
        table = run_esslocal("compare", *sources, "--table=voc", "--format=markdown").output
        click.echo(f"Classes: {classes}\n\n{table}")
    plot_ap_curves(points_by_series, work / "few-shot.png")


if __name__ == "__main__":
    main()
