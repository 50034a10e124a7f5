"""Runs on VOC2006 for the papers' tables. All tables share these work directories and one cache."""

from dataclasses import dataclass
from pathlib import Path

import click

from esslocal.utils.errors import InputError
from scripts.download import fetch_voc2006
from scripts.runs import VOC2006_CLASSES, run_esslocal

DOWNLOAD_DIRECTORY = Path("data/downloads")
WORK_DIRECTORY = Path("work/voc2006")
CLASS_NAMES = VOC2006_CLASSES.split(",")
TEST_SPLITS = "trainval", "test"
VALIDATION_SPLITS = "train", "val"

source_options = [
    click.Option(
        ["--voc"],
        type=click.Path(path_type=Path),
        help="The unpacked dataset, instead of a download.",
    ),
    click.Option(["--mirror"], help="A URL or directory that holds the two VOC2006 archives."),
]


@dataclass
class Experiments:
    """Runs configs on VOC2006, and records whether any run skipped an unreadable image."""

    dataset: Path
    has_skipped_images: bool = False

    @classmethod
    def from_source(cls, voc, mirror):
        """Use the directory `voc`, or else download the dataset from `mirror` or its own server."""
        try:
            return cls(voc or fetch_voc2006(DOWNLOAD_DIRECTORY, mirror))
        except InputError as error:
            raise click.ClickException(str(error)) from None

    def run_config(self, config, *settings, splits=TEST_SPLITS, output_format="json"):
        """Run the stale stages of `config` with `KEY=VALUE` settings, and return the result."""
        outcome = run_esslocal(
            *("run", self.dataset, "--config", config, "--classes", VOC2006_CLASSES),
            *("--work", get_work_directory(config, *settings, splits=splits)),
            *("--cache", WORK_DIRECTORY / "cache", "--protocol", "voc2006", "--table", "voc"),
            *("--train-split", splits[0], "--test-split", splits[1], "--format", output_format),
            *(f"--set={setting}" for setting in settings),
            quiet=False,
            allow_skipped=True,
        )
        self.has_skipped_images |= bool(outcome.exit_status)
        return outcome

    def fail_if_skipped(self):
        if self.has_skipped_images:
            raise click.ClickException("the tables lack the unreadable images that are named above")


def get_work_directory(config, *settings, splits=TEST_SPLITS):
    return WORK_DIRECTORY / splits[1] / ",".join([Path(config).stem, *settings])


def get_seed_settings(seed):
    """Return no setting for the default seed, so that every table finds the same run."""
    return [f"seed={seed}"] if seed else []


def get_metric_row(metrics, key="ap", classes=CLASS_NAMES):
    """Return the metric `key` of each class in `evaluate --json` output, then their mean."""
    values = [metrics["classes"][label][key] for label in classes]
    return [*values, sum(values) / len(values)]
