"""Make every VOC2006 table, and a precision-recall figure per class. Finished runs are reused."""

import click
import numpy as np
from matplotlib.figure import Figure

from esslocal.backbones.pretrained import has_deep_extra
from esslocal.pipeline.evaluate import read_scored_detections
from esslocal.pipeline.plan import load_saved_plan
from esslocal.report.published import load_published
from esslocal.scoring.curves import compute_pr_curve
from esslocal.scoring.evaluate import match
from esslocal.utils.text_tables import render_table
from scripts.experiments.context_table import format_context_tables
from scripts.experiments.voc2006 import (
    CLASS_NAMES,
    VALIDATION_SPLITS,
    WORK_DIRECTORY,
    Experiments,
    get_metric_row,
    get_seed_settings,
    get_work_directory,
    source_options,
)
from scripts.runs import run_esslocal

CONFIG_NAMES = "paper", "talk", "classic"
PRETRAINED_CONFIG_NAMES = "weak", "deep"
SEED_COUNT = 3
NO_OFFSET = "localizer.offset=0"
NO_FOLDED_BIAS = "localizer.fold_bias=false"
SMALL_SAMPLE = "features.surf.sample=3000"
RAW_COUNTS = "localizer.scaling=none"
READING_SETTINGS = {
    "paper": [],
    "no offset": [NO_OFFSET],
    "no folded bias": [NO_FOLDED_BIAS],
    "neither": [NO_OFFSET, NO_FOLDED_BIAS],
    "a tenth of the codebook sample": [SMALL_SAMPLE],
    "all three changes": [NO_OFFSET, NO_FOLDED_BIAS, SMALL_SAMPLE],
    "raw counts": [RAW_COUNTS],
    "raw counts, no offset": [RAW_COUNTS, NO_OFFSET],
}


def format_table(title, rows):
    """Format a mapping from row name to a value per class and their mean, as Markdown."""
    named_rows = [[name, *values] for name, values in rows.items()]
    return render_table([title, *CLASS_NAMES, "mean"], named_rows, "markdown")


def get_published_rows(key):
    """Return a published table's rows. Only a row that has every class has a mean."""
    return {
        name: [*values, None if None in values else float(np.mean(values))]
        for name, values in load_published()[key].select_classes(CLASS_NAMES).items()
    }


def format_table2(metrics_by_config, metrics_by_pretrained_config):
    """Format Table 2. A config that uses pretrained weights is in Competition 4."""
    rows = get_published_rows("table2")
    best = [max(filter(None, column)) for column in zip(*rows.values(), strict=True)][:-1]
    rows["best published, per class"] = [*best, float(np.mean(best))]
    rows |= {config: get_metric_row(metrics) for config, metrics in metrics_by_config.items()}
    for config, metrics in metrics_by_pretrained_config.items():
        rows[f"{config} (Comp 4)"] = get_metric_row(metrics)
    rows["paper, central box"] = get_metric_row(metrics_by_config["paper"]["baseline"])
    return format_table("Table 2: AP", rows)


def format_table3(metrics_by_config):
    rows = {}
    for name, published in get_published_rows("table3").items():
        rows[f"{name}, published"] = published
        for config, metrics in metrics_by_config.items():
            rows[f"{name}, {config}"] = get_metric_row(metrics, name.replace(" ", "_"))
    return format_table("Table 3", rows)


def format_classification_table():
    rows = {}
    for config in CONFIG_NAMES:
        options = "--work", get_work_directory(config), "--task", "classification", "--json"
        rows[config] = get_metric_row(run_esslocal("evaluate", *options).parsed_output, "auc")
    return format_table("Classification: ROC AUC", rows)


def format_seed_table(experiments):
    rows = {
        f"seed {seed}": get_metric_row(
            experiments.run_config("paper", *get_seed_settings(seed)).parsed_output
        )
        for seed in range(SEED_COUNT)
    }
    rows["standard deviation"] = np.std([*rows.values()], axis=0, ddof=1).tolist()
    return format_table("paper: AP", rows)


def format_reading_tables(experiments):
    """Undo each of our readings of the report in turn, from `train` to `val`."""
    metrics_by_reading = {
        name: experiments.run_config("paper", *settings, splits=VALIDATION_SPLITS).parsed_output
        for name, settings in READING_SETTINGS.items()
    }
    return "\n\n".join(
        format_table(
            title,
            {name: get_metric_row(metrics, key) for name, metrics in metrics_by_reading.items()},
        )
        for title, key in (("AP on val", "ap"), ("Total precision on val", "total_precision"))
    )


def save_precision_recall_figures(metrics_by_config, output_directory):
    """Write `CLASS.png` for each class, and `all-classes.png` with a panel for each."""
    curves_by_config = {config: compute_curves(config) for config in CONFIG_NAMES}
    output_directory.mkdir(parents=True, exist_ok=True)
    overview = Figure((15, 6), layout="constrained")
    for label, panel in zip(CLASS_NAMES, overview.subplots(2, 5).flat, strict=True):
        figure = Figure((4.5, 4), layout="constrained")
        for axes in (panel, figure.subplots()):
            for config, curves in curves_by_config.items():
                ap = metrics_by_config[config]["classes"][label]["ap"]
                axes.plot(*curves[label], label=f"{config}, AP {ap:.3f}")
            axes.set(title=label, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
            axes.legend(fontsize="small")
        figure.savefig(output_directory / f"{label}.png", dpi=150)
    overview.savefig(output_directory / "all-classes.png", dpi=80)


def compute_curves(config):
    """Return each class's (recall, precision) arrays for the finished run of `config`."""
    plan, curves = load_saved_plan(get_work_directory(config)), {}
    detections = read_scored_detections(plan)
    for label in CLASS_NAMES:
        matching = match(detections, plan.selection.scored_images, label, "voc2006")
        curves[label] = compute_pr_curve(matching.true, matching.false, matching.objects)
    return curves


@click.command(help=__doc__, params=list(source_options))
def main(voc, mirror):
    experiments = Experiments.from_source(voc, mirror)
    metrics_by_config = {
        config: experiments.run_config(config).parsed_output for config in CONFIG_NAMES
    }
    metrics_by_pretrained_config = {
        config: experiments.run_config(config).parsed_output
        for config in (PRETRAINED_CONFIG_NAMES if has_deep_extra() else ())
    }
    if not metrics_by_pretrained_config:
        click.echo("Table 2 has no rows for weak and deep, which need the deep extra.", err=True)
    tables = [
        format_table2(metrics_by_config, metrics_by_pretrained_config),
        format_table3(metrics_by_config),
        format_classification_table(),
        format_context_tables(experiments),
        format_seed_table(experiments),
        format_reading_tables(experiments),
    ]
    text = "\n\n".join(tables) + "\n"
    (WORK_DIRECTORY / "tables.md").write_text(text, "utf-8")
    click.echo(text)
    save_precision_recall_figures(metrics_by_config, WORK_DIRECTORY / "figures")
    click.echo(f"The tables and figures are in {WORK_DIRECTORY}.", err=True)
    experiments.fail_if_skipped()


if __name__ == "__main__":
    main()
