"""Time the product beside its peers, on one thread unless a row says otherwise.

PARTS picks tables; all by default. An absent peer or dataset is reported as not measured.
"""

from pathlib import Path
from types import SimpleNamespace

import click
import cv2
from threadpoolctl import threadpool_limits

from scripts.bench import commands, features, growth, interrupts, limits, pipeline, qualities, sums
from scripts.bench.maps import RealMaps
from scripts.runs import run_benchmark

BENCHMARK_PARTS = {
    "real": sums.measure_real_maps,
    "drawn": sums.measure_synthetic_maps,
    "batch": sums.measure_batches,
    "hard": sums.measure_hard_maps,
    "growth": growth.measure_growth,
    "pyramids": qualities.measure_pyramids,
    "functions": qualities.measure_other_qualities,
    "shapes": qualities.measure_shapes,
    "features": features.measure_features,
    "start-up": commands.measure_start_up,
    "commands": commands.measure_commands,
    "limits": limits.measure_rejections,
    "interrupts": interrupts.measure_interrupts,
    "paper": pipeline.measure_paper_run,
    "tenfold": pipeline.measure_tenfold_run,
}
DIRECTORY_TYPE = click.Path(path_type=Path, exists=True, file_okay=False)
FILE_TYPE = click.Path(exists=True, dir_okay=False, resolve_path=True)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(BENCHMARK_PARTS)))
@click.option("--voc", type=DIRECTORY_TYPE, help="VOC2007 trainval.")
@click.option(
    "--work",
    type=DIRECTORY_TYPE,
    multiple=True,
    help="A finished `paper` run to take maps from; repeatable.  [default: a new one on --voc]",
)
@click.option("--ess", type=FILE_TYPE, help="The authors' search, as a shared library.")
@click.option("--iess", type=FILE_TYPE, help="I-ESS, as a shared library.")
@click.option("--examples", type=DIRECTORY_TYPE, help="The authors' example files.")
@click.option("--surf-python", help="A Python whose OpenCV has SURF, such as 3.4.2.")
@click.option("--count", default=150, type=click.IntRange(15), help="How many real maps.")
@click.option(
    "--out", default="work/bench", type=click.Path(path_type=Path), help="For runs and plots."
)
def main(parts, work, **other_options):
    options = SimpleNamespace(**other_options)
    options.out.mkdir(parents=True, exist_ok=True)
    if options.voc and not work:
        work = [options.out / "paper"]
        run_benchmark(options.voc, work[0], "paper")
    options.runs = [RealMaps(directory) for directory in work]
    cv2.setNumThreads(1)
    threadpool_limits(1)
    for part in parts or BENCHMARK_PARTS:
        BENCHMARK_PARTS[part](options)


main()
