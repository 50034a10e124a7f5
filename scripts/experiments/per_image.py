"""Measure CPU time from file to boxes on one thread, interleaving the models and the peer.

Each directory of SETS is in VOC layout. Its models are WORK/CONFIG/SET/model.onnx, as `make fields`
writes them. The peer is a float32 ONNX graph of YOLOv5n for 640 × 480 pixels, which is timed
without decoding or NMS.
"""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

import esslocal
from esslocal.formats.model_onnx import require_runtime
from esslocal.utils.process import limit_threads
from esslocal.utils.text_tables import render_table

PEER_NAME = "YOLOv5n"


def load_peer(path):
    """Return a function that runs the peer's graph once, and ignores its argument."""
    onnxruntime = require_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (graph_input,) = session.get_inputs()
    pixels = np.random.default_rng(0).random(graph_input.shape, np.float32)
    return lambda _: session.run(None, {graph_input.name: pixels})


def measure_milliseconds(function):
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def measure_set(dataset, model_paths, run_peer, image_count):
    """Return the mean milliseconds of the peer and of each model, on images of `val`."""
    functions = [run_peer, *(esslocal.load_model(path, "cpu").localize for path in model_paths)]
    images = [annotation.image for annotation in esslocal.load_dataset(dataset, "val")]
    times = [
        [measure_milliseconds(partial(function, image)) for function in functions]
        for image in images[: image_count + 1]
    ]
    return np.mean(times[1:], axis=0)  # The first image loads kernels.


def plot_ap_against_time(points, path):
    """Plot `points`, which maps names to (time relative to the peer's, AP50)."""
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(*zip(*points.values(), strict=True), "o")
    for name, position in points.items():
        axes.annotate(name, position, (0, 6), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel=f"CPU time per image, relative to {PEER_NAME}", ylabel="Mean AP50")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--sets", type=click.Path(path_type=Path, exists=True), required=True)
@click.option("--peer", type=click.Path(path_type=Path, exists=True), required=True)
@click.option("--work", default="work/fields", type=click.Path(path_type=Path))
@click.option("--config", "configs", multiple=True, default=["fast", "deep"])
@click.option("--images", "image_count", default=20, show_default=True)
@click.option("--ap", "aps", type=(str, float), multiple=True, help="A name and its AP50, to plot.")
@click.option("--plot", "plot_path", default="accuracy-and-time.png", show_default=True)
def main(sets, peer, work, configs, image_count, aps, plot_path):
    times_by_set, run_peer = {}, load_peer(peer)
    with limit_threads(1):
        for dataset in sorted(path for path in sets.iterdir() if path.is_dir()):
            # A config that cannot be exported has only a model.npz.
            paths = [max((work / name / dataset.name).glob("model.*")) for name in configs]
            times_by_set[dataset.name] = measure_set(dataset, paths, run_peer, image_count)
    times_by_set["mean"] = means = np.mean(list(times_by_set.values()), axis=0)
    rows = [
        [name, *(f"{value:.0f} ms ({value / times[0]:.2f}×)" for value in times)]
        for name, times in times_by_set.items()
    ]
    click.echo(render_table(["set", PEER_NAME, *configs], rows, "markdown"))
    if aps:
        ratios = dict(zip([PEER_NAME, *configs], means / means[0], strict=True))
        plot_ap_against_time({name: (ratios[name], ap) for name, ap in aps}, plot_path)


if __name__ == "__main__":
    main()
