"""Helpers that run the command line in tests, with settings small enough to finish in seconds."""

import json
import sys
from pathlib import Path

from click.testing import CliRunner

from esslocal.cli import main
from scripts import small

CLI_COMMAND = [sys.executable, "-m", "esslocal"]
BACKBONE_PATH = Path(__file__).parent / "stored/format-1/backbone"
SMALL_DEEP_OVERRIDES = [
    f"features.dino.model='{BACKBONE_PATH}'",
    "data.longest=96",
    "training.steps=60",
]
OVERRIDES_BY_CONFIG = small.SMALL_SETTINGS | {
    "deep": SMALL_DEEP_OVERRIDES,
    "fast": [*SMALL_DEEP_OVERRIDES, "features.convnet.model=''"],
}


def run_cli(*arguments, status=0):
    """Run `esslocal` in this process, assert its exit `status`, and return Click's result."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def build_config_options(*settings, config="paper"):
    """Return the options that select a small version of `config`, with `settings` overridden."""
    overrides = *OVERRIDES_BY_CONFIG[config], *settings
    return ["--config", config, *(f"--set={override}" for override in overrides)]


def run_pipeline(dataset, work, *settings, config="paper", extra=(), status=0):
    """Run all five stages with one job and JSON output. `extra` is further options."""
    options = "--jobs", 1, "--json", *build_config_options(*settings, config=config), *extra
    return run_cli("run", dataset, "--work", work, *options, status=status)


def parse_metrics(result):
    """Parse the JSON that a command printed."""
    return json.loads(result.stdout)


def read_result_files(work):
    """Return the content of each results file of a work directory, by name."""
    return {path.name: path.read_bytes() for path in (work / "results").glob("*.txt")}
