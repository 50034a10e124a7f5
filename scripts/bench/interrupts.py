"""How soon Ctrl-C stops each command that can run for long, at random moments."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np

from scripts.bench.timing import print_table
from scripts.runs import start_esslocal, stop_process

_TRIAL_COUNT = 8


def _prepare_commands(directory, options):
    """Return, by name, the maximum delay of the interrupt in seconds and then the arguments."""
    rng = np.random.default_rng(0)
    np.save(noise := directory / "noise.npy", rng.standard_normal((6000, 6000), np.float32))
    np.save(small := directory / "small.npy", rng.standard_normal((1000, 1000)))
    (directory / "points").write_text("12 345 1\n678 90 0\n" * 6_000_000)
    (directory / "weights").write_text("-1\n1\n")
    points = (
        "--points",
        directory / "points",
        "--weights",
        directory / "weights",
        "--size",
        "999x999",
    )
    commands = {
        "search, 6,000 × 6,000 of noise": (3, "search", noise),
        "search --shape rotated": (3, "search", small, "--shape", "rotated"),
        "search --points, 12 million": (2, "search", *points),
        "search, while compiling": (4, "search", noise),
    }
    if not options.voc:
        return commands
    finished_work, run_arguments = (
        options.runs[0].work,
        ("run", options.voc, "--work", directory / "work", "--config"),
    )
    images = options.voc / "JPEGImages"
    return commands | {
        "check": (2, "check", options.voc),
        "evaluate": (0.5, "evaluate", "--work", finished_work),
        "report": (0.7, "report", "--work", finished_work),
        "localize --model": (4, "localize", "--model", finished_work / "model.npz", images),
        "run, paper": (30, *run_arguments, "paper"),
        "run, paper, while compiling": (6, *run_arguments, "paper", "--jobs", 1),
        "run, deep": (12, *run_arguments, "deep"),
    }


def measure_interrupts(options):
    rng, rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory(dir=options.out) as temporary:
        directory = Path(temporary)
        for name, (max_delay, *arguments) in _prepare_commands(directory, options).items():
            cold_cache_environment = (
                {"NUMBA_CACHE_DIR": str(directory / "work")} if "compiling" in name else {}
            )
            outcomes = []
            for delay in rng.uniform(0.1, max_delay, _TRIAL_COUNT):
                with start_esslocal(*arguments, env=os.environ | cold_cache_environment) as process:
                    log, seconds = stop_process(process, delay, signal.SIGINT)
                outcomes.append((seconds, "Traceback" in log))
                shutil.rmtree(directory / "work", ignore_errors=True)
            seconds, tracebacks = zip(*outcomes, strict=True)
            rows.append([name, f"{max(seconds):.2f}", sum(tracebacks)])
    print_table("Ctrl-C", ["Command", f"Longest of {_TRIAL_COUNT}, s", "Tracebacks"], rows)
