"""The talk's table on VOC2006: AP with learned, fixed and no context, then the learned β."""

from pathlib import Path

import click
import numpy as np

from esslocal.formats.model_npz import read_archive
from esslocal.report.published import load_published
from esslocal.utils.text_tables import render_table
from scripts.experiments.voc2006 import TEST_SPLITS, WORK_DIRECTORY, Experiments, source_options
from scripts.runs import VOC2006_CLASSES, run_esslocal

CONTEXT_NAMES = {"learned": "learned", "fixed": "fixed", "absent": "no context"}
"""The talk's name for each value of `structured.beta`."""


def format_context_tables(experiments, config="talk"):
    """Sweep the kinds of context, and format the tables on the talk's seven classes."""
    published_rows, rows = load_published()["talk"].rows, []
    classes, directory = sorted(published_rows["learned"]), WORK_DIRECTORY / "context"
    # The talk reports every row on `test`. Nothing is chosen from this table.
    outcome = run_esslocal(
        *("sweep", experiments.dataset, "--work", directory, "--cache", WORK_DIRECTORY / "cache"),
        *("--config", config, "--classes", VOC2006_CLASSES),
        *("--train-split", TEST_SPLITS[0], "--val-split", TEST_SPLITS[1]),
        f"--grid=structured.beta={','.join(CONTEXT_NAMES)}",
        quiet=False,
        allow_skipped=True,
    )
    experiments.has_skipped_images |= bool(outcome.exit_status)
    options = "--classes", ",".join(classes), "--protocol", "voc2006", "--json"
    methods = {
        CONTEXT_NAMES[method["settings"]["structured.beta"]]: method
        for method in run_esslocal("compare", directory, *options).parsed_output
    }
    for name, method in methods.items():
        aps = [method["classes"][label]["mean_ap"] for label in classes]
        published = [published_rows[name][label] for label in classes]
        rows.append([f"{name}, ours", *aps, method["mean_ap"]])
        rows.append([f"{name}, published", *published, float(np.mean(published))])
    model_path = Path(methods["learned"]["runs"][0]["path"], "model.npz")
    local_betas, global_betas = read_relative_betas(model_path, classes).tolist()
    beta_rows = [["local", *local_betas], ["global", *global_betas]]
    return "\n\n".join(
        [
            render_table(["AP by context", *classes, "mean"], rows, "markdown"),
            render_table(["learned β", *classes], beta_rows, "markdown"),
        ]
    )


def read_relative_betas(model_path, classes):
    """Return the (2, classes) local and global β, with the restriction kernel's as the unit."""
    header, arrays = read_archive(model_path)
    class_indices = [header["classes"].index(label) for label in classes]
    betas = np.array([arrays[f"class-{index}.beta"] for index in class_indices]).T
    return betas[1:] / betas[0]


@click.command(help=__doc__, params=list(source_options))
def main(voc, mirror):
    experiments = Experiments.from_source(voc, mirror)
    click.echo(format_context_tables(experiments))
    experiments.fail_if_skipped()


if __name__ == "__main__":
    main()
