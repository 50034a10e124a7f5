"""The field table: train on each set's `train`, export the model, and score it on `val`."""

import json
from pathlib import Path

import click
import numpy as np

import esslocal
from esslocal.utils.text_tables import render_table
from scripts.runs import run_esslocal


def train_and_export(dataset, work, options):
    """Return the CPU minutes and peak gigabytes of training, which `work` keeps for later calls."""
    cost_path, common_options = work / "cost.json", ("--work", work, "--jobs", 1)
    if not cost_path.exists():
        splits = "--train-split", "train", "--test-split", "tune"
        stages = [
            run_esslocal("extract", dataset, *common_options, *splits, *options),
            run_esslocal("train", *common_options),
        ]
        minutes = sum(stage.cpu_seconds for stage in stages) / 60
        cost_path.write_text(json.dumps([minutes, max(stage.megabytes for stage in stages) / 1000]))
    if not (work / "model.onnx").exists():
        run_esslocal("export", work / "model.npz", quiet=False)
    return json.loads(cost_path.read_text())


def score_model(model, dataset, split):
    """Return AP50 and COCO AP."""
    images = esslocal.load_dataset(dataset, split)
    detections = esslocal.Detections.concatenate(list(model.localize_each(images, -np.inf)))
    return [
        esslocal.evaluate(detections, images, protocol=protocol).mean.ap
        for protocol in ("voc2010", "coco")
    ]


@click.command(help=__doc__)
@click.option("--sets", type=click.Path(path_type=Path, exists=True), required=True)
@click.option("--only", "names", multiple=True, help="A set's name. The default is all sets.")
@click.option("--config", default="deep", show_default=True)
@click.option("--split", default="val", show_default=True, help="Choose settings on `tune`.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True)
@click.option("--work", default="work/fields", type=click.Path(path_type=Path))
def main(sets, names, config, split, settings, work):
    rows, options = {}, ["--config", config, *(f"--set={setting}" for setting in settings)]
    for name in names or sorted(path.name for path in sets.iterdir() if path.is_dir()):
        work_directory = work / "-".join([Path(config).stem, *settings]) / name
        cost = train_and_export(sets / name, work_directory, options)
        scores = score_model(esslocal.load_model(work_directory / "model.onnx"), sets / name, split)
        rows[name] = [*scores, *cost]
        click.echo(f"{name}: {scores[0]:.3f} / {scores[1]:.3f}", err=True)
    rows["mean"] = np.mean(list(rows.values()), axis=0).tolist()
    header = ["set", "AP50", "COCO AP", "training, CPU minutes", "GB"]
    click.echo(render_table(header, [[name, *row] for name, row in rows.items()], "markdown"))


if __name__ == "__main__":
    main()
