"""Stop runs at random moments, and check that each rerun ends as an undisturbed run does.

Trials cycle through the stages and configs. Most runs get SIGKILL; the last third get Ctrl-C.
"""

import itertools
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np

from esslocal.formats.synthetic import draw_dataset
from scripts.runs import run_esslocal, start_esslocal, stop_process
from scripts.small import SMALL_SETTINGS

STAGE_NAMES = "start-up", "extract", "codebook", "train", "localize", "evaluate"
CONFIG_CYCLE = "paper", "talk", "classic", "paper", "paper"


def read_outputs(work):
    return {path.name: path.read_bytes() for path in [work / "model.npz", *work.glob("results/*")]}


def get_shard_times(work):
    return {path: path.stat().st_mtime_ns for path in work.glob("cache/*/*.pack")}


def parse_started_stage(line):
    """Return the stage that a line of a run's log starts, if any."""
    match = re.match(r"(\w+): running|localize: done", line)
    return match and (match[1] or "evaluate")


def measure_stage_durations(arguments):
    timestamps = [time.perf_counter()]
    with start_esslocal(*arguments) as process:
        timestamps += [time.perf_counter() for line in process.stderr if parse_started_stage(line)]
    return dict(zip(STAGE_NAMES, np.diff([*timestamps, time.perf_counter()]), strict=True))


def interrupt_run(arguments, stage, delay, signal_number):
    """Return the interrupted stage (None if the run had ended), and the seconds to stop it."""
    with start_esslocal(*arguments) as process:
        if stage != "start-up":
            next(line for line in process.stderr if parse_started_stage(line) == stage)
        log, seconds = stop_process(process, delay, signal_number)
    reached = [stage, *filter(None, map(parse_started_stage, log.splitlines()))][-1]
    return reached if process.returncode else None, seconds


@click.command(help=__doc__)
@click.option("--count", default=75)
@click.option("--images", default=400)
@click.option("--jobs", default=2)
def main(count, images, jobs):
    rng, interrupt_counts, delays = np.random.default_rng(0), Counter(), [0]
    with tempfile.TemporaryDirectory() as directory:
        data, work, runs = Path(directory, "data"), Path(directory, "work"), {}
        draw_dataset(data, images=images)
        for config in dict.fromkeys(CONFIG_CYCLE):
            settings = [f"--set={setting}" for setting in SMALL_SETTINGS[config]]
            arguments = "run", data, "--work", work, "--config", config, *settings, f"--jobs={jobs}"
            for _ in range(2):  # The first may have to compile.
                shutil.rmtree(work, ignore_errors=True)
                runs[config] = arguments, measure_stage_durations(arguments), read_outputs(work)
        trials = zip(itertools.cycle(CONFIG_CYCLE), itertools.cycle(STAGE_NAMES))
        while interrupt_counts.total() < count:
            shutil.rmtree(work, ignore_errors=True)
            config, stage = next(trials)
            arguments, seconds, expected = runs[config]
            signal_number = (
                signal.SIGKILL if interrupt_counts.total() < count * 2 / 3 else signal.SIGINT
            )
            stage, delay = interrupt_run(
                arguments, stage, rng.uniform(0, seconds[stage]), signal_number
            )
            interrupt_counts.update([(signal_number.name, stage)] if stage else [])
            delays += [delay] * (signal_number == signal.SIGINT)
            shard_times = get_shard_times(work)
            run_esslocal(*arguments)
            if (
                read_outputs(work) != expected
                or not shard_times.items() <= get_shard_times(work).items()
            ):
                raise click.ClickException(f"{config}, {stage}: other output, or repeated work")
    click.echo(f"{count} reruns were identical and repeated no finished work")
    for signal_number in ("SIGKILL", "SIGINT"):
        click.echo(
            f"{signal_number}: "
            + ", ".join(
                f"{interrupt_counts[signal_number, stage]} in {stage}" for stage in STAGE_NAMES
            )
        )
    click.echo(f"Ctrl-C took at most {max(delays):.2f} s")


if __name__ == "__main__":
    main()
