"""Whole `paper` runs: beside OpenCV's SURF alone, on one core, and at ten times the size."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from esslocal.features.colour import normalize_to_grey
from esslocal.images.decoding import read_image
from scripts.bench.features import time_opencv_surf
from scripts.bench.timing import print_table
from scripts.runs import run_benchmark

TABLE_HEADER = ["Run", "Seconds", "Peak MB", "Mean AP"]
ROUND_COUNT = 5


def _run_paper(dataset, options, jobs=2):
    with tempfile.TemporaryDirectory(dir=options.out) as work:
        return run_benchmark(dataset, work, "paper", options=["--jobs", jobs])


def _format_row(name, *runs):
    seconds, megabytes = (
        np.median([run.seconds for run in runs]),
        max(run.megabytes for run in runs),
    )
    return [name, f"{seconds:.1f}", f"{megabytes:,.0f}", runs[0].parsed_output["mean"]["ap"]]


def measure_paper_run(options):
    """Runs on two cores and on one alternate, since a shared machine's speed drifts."""
    if not options.voc:
        return print_table("The paper run", TABLE_HEADER, [["not measured", "", "", ""]])
    rounds = [
        [_run_paper(options.voc, options, jobs) for jobs in (2, 1)] for _ in range(ROUND_COUNT)
    ]
    rows = list(map(_format_row, ("Two cores", "One core"), *rounds, strict=True))
    speedups = sorted(one_core.seconds / two_cores.seconds for two_cores, one_core in rounds)
    note = f"Medians of {ROUND_COUNT}. Speedups from the second core: "
    note += ", ".join(f"{speedup:.2f}" for speedup in speedups)
    seconds = "not measured"
    if options.surf_python:
        paths = sorted(options.voc.glob("JPEGImages/*.jpg"))
        greys = [normalize_to_grey(read_image(path)[0]) for path in paths[::10]]
        with ThreadPoolExecutor(2) as pool:
            halves = pool.map(
                lambda half: time_opencv_surf(options.surf_python, greys[half::2], 1), (0, 1)
            )
        seconds = f"{max(sum(half['seconds']) for half in halves) * len(paths) / len(greys):.1f}"
    rows.append(["OpenCV's SURF alone, two cores, from every tenth image", seconds, "", ""])
    return print_table("The paper run", TABLE_HEADER, rows, note)


def measure_tenfold_run(options):
    """Each image under ten names, with bytes added so that the cache takes each for a new one."""
    if not options.voc:
        return print_table("Ten times the images", TABLE_HEADER, [["not measured", "", "", ""]])
    large, rng = options.out / "tenfold/VOC2007", np.random.default_rng(0)
    shutil.rmtree(large, ignore_errors=True)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (large / name).mkdir(parents=True)
    for split in ("train", "val"):
        listing = Path("ImageSets/Main", f"{split}.txt")
        sources = rng.permutation((options.voc / listing).read_text().split() * 10)
        (large / listing).write_text("".join(f"{split}{n:06}\n" for n in range(len(sources))))
        for number, source in enumerate(sources):
            name = f"{split}{number:06}"
            content = (options.voc / f"JPEGImages/{source}.jpg").read_bytes()
            (large / f"JPEGImages/{name}.jpg").write_bytes(content + name.encode())
            shutil.copy(
                options.voc / f"Annotations/{source}.xml", large / f"Annotations/{name}.xml"
            )
    rows = [
        _format_row("The benchmark", _run_paper(options.voc, options)),
        _format_row("Ten times the images", _run_paper(large, options)),
    ]
    return print_table("Ten times the images", TABLE_HEADER, rows)
