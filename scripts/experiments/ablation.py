"""Measure the effect of each change to `paper`, on three classes of the VOC2007 benchmark."""

from pathlib import Path

import click

from scripts.runs import run_esslocal


def get_feature_settings(descriptor):
    settings = f"descriptor={descriptor}", "words=500", "step=12", "store=false"
    return [f"features.{descriptor}.{setting}" for setting in settings]


GRID_SETTINGS = ["features.surf.step=12", "features.surf.sizes=[20,36,64]"]
STRUCTURED_SETTINGS = ["localizer.learner=structured", "localizer.C=0.3", "ranker.by=box"]
VARIANT_SETTINGS = {
    "paper": [],
    "Grid sampling": ["features.surf.sampling=grid", *GRID_SETTINGS],
    "Random sampling": ["features.surf.sampling=random", *GRID_SETTINGS],
    "+ gradient channel": get_feature_settings("gradients"),
    "+ colour channel": get_feature_settings("colour"),
    "+ texture channel": get_feature_settings("texture"),
    "Naive Bayes": ["localizer.learner=naive-bayes"],
    "Logistic regression": ["localizer.learner=logistic"],
    "Dense model": [
        "localizer.learner=dense",
        "localizer.window=5",
        "search.lattice=20",
        "ranker.by=box",
    ],
    "Mined itemsets and graphs": [
        "localizer.learner=boosting",
        "localizer.rounds=800",
        "localizer.offset=0.15",
        "search.lattice=12",
        "ranker.by=box",
    ],
    "Learned prior": ["localizer.prior=0.05"],
    "Three boxes per image": ["search.boxes=3"],
    "Refinement of three boxes": [
        "search.boxes=3",
        "ranker.by=network",
        "refiner.steps=600",
        "refiner.hidden=[64]",
    ],
    "Structured training": STRUCTURED_SETTINGS,
    "Structured, two-level pyramid": [*STRUCTURED_SETTINGS, "structured.levels=2"],
    "Structured, χ² restriction": [
        *STRUCTURED_SETTINGS,
        "structured.restriction=chi2",
        "structured.lattice=5",
        "search.lattice=5",
        "localizer.max_images=600",
    ],
    "Structured, fixed context": [*STRUCTURED_SETTINGS, "structured.beta=fixed"],
    "Structured, learned context": [*STRUCTURED_SETTINGS, "structured.beta=learned"],
}


@click.command(help=__doc__)
@click.option("--voc", type=click.Path(path_type=Path, exists=True), required=True)
@click.option("--work", default="work/ablation", type=click.Path(path_type=Path))
@click.option("--classes", default="bicycle,car,cat")
@click.option(
    "--only", default="", help="Besides `paper`, the parts whose names contain this text."
)
@click.option("--seeds", default=1, help="The number of seeds per row.")
def main(voc, work, classes, only, seeds):
    options = "--config", "paper", "--classes", classes, "--cache", work / "cache", "--seeds", seeds
    sources = []
    for number, (name, settings) in enumerate(VARIANT_SETTINGS.items()):
        if not settings or only in name:
            directory = work / f"part-{number}"
            overrides = (f"--set={setting}" for setting in settings)
            run_esslocal("sweep", voc, "--work", directory, *options, *overrides, quiet=False)
            sources += [directory, "--name", name]
    click.echo(
        run_esslocal("compare", *sources, "--table=voc", "--format=markdown").output, nl=False
    )


if __name__ == "__main__":
    main()
