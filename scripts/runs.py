"""Running the command line from a script, with its time and memory."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VOC2006_CLASSES = "bicycle,bus,car,cat,cow,dog,horse,motorbike,person,sheep"
ESSLOCAL_COMMAND = sys.executable, "-m", "esslocal"


class CommandResult(NamedTuple):
    output: str
    seconds: float
    megabytes: float
    """The peak, over the command and its workers together, of resident memory (Linux only)."""
    exit_status: int
    cpu_seconds: float

    @property
    def parsed_output(self):
        return json.loads(self.output)


def run_command(*command, allow_skipped=False):
    """Run a command, and exit with its status if it fails.

    With `allow_skipped`, a failure that still printed its results returns them: esslocal fails
    in that way when it has skipped an unreadable image.
    """
    start, peak, cpu_start = time.perf_counter(), 0, sum(os.times()[2:4])
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=0.1)
                break
            peak = max(peak, _count_resident_pages(process.pid))
    if process.returncode and not (allow_skipped and output):
        sys.exit(process.returncode)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start
    return CommandResult(output, seconds, peak * 4096 / 1e6, process.returncode, cpu_seconds)


def _count_resident_pages(pid):
    try:
        children = " ".join(
            path.read_text() for path in Path(f"/proc/{pid}").glob("task/*/children")
        )
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) + sum(
            map(_count_resident_pages, children.split())
        )
    except OSError:
        return 0


def stop_process(process, delay, signal_number):
    """Send a signal after `delay` seconds. Return the rest of the log, and the seconds to exit.

    Ctrl-C goes to the whole group, as from a terminal, and a kill to the parent alone.
    """
    time.sleep(delay)
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    start = time.perf_counter()
    return process.stderr.read(), time.perf_counter() - start


def start_esslocal(*arguments, **options):
    """Start the command in its own process group, with its log on a pipe."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    command = [*ESSLOCAL_COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, start_new_session=True, **pipes | options)


def run_esslocal(*arguments, quiet=True, allow_skipped=False):
    return run_command(
        *ESSLOCAL_COMMAND, *["--quiet"] * quiet, *arguments, allow_skipped=allow_skipped
    )


def run_benchmark(dataset, work, config, *settings, classes=VOC2006_CLASSES, options=()):
    """Run all five stages, from `train` to `val`."""
    setting_options = [f"--set={setting}" for setting in settings]
    config_options = "--config", config, "--classes", classes, "--test-split", "val"
    return run_esslocal(
        "run", dataset, "--work", work, *config_options, *setting_options, *options, "--json"
    )
