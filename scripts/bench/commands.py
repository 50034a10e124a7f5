"""Every command and public function, on a small input and a large one."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import esslocal as api
from esslocal.datasets.dataset import open_dataset
from esslocal.formats.synthetic import draw_dataset
from esslocal.images.decoding import read_image
from scripts.bench.growth import make_array_arguments, make_point_arguments
from scripts.bench.timing import print_table
from scripts.runs import VOC2006_CLASSES, run_command, run_esslocal

PAPER_OPTIONS = "--config", "paper"


def time_command(*arguments, repeats=2):
    return min(run_esslocal(*arguments).seconds for _ in range(repeats))


def time_second_call(function, *arguments):
    """Return the seconds of the second of two calls, which excludes imports."""
    function(*arguments)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _time_all_calls(dataset, directory, side, extra_options=()):
    """Return the seconds of each call by name. `side` sets the size of the maps and the image."""
    work, model = ("--work", directory / "work"), directory / "work/model.npz"
    times = {
        "extract": time_command(
            "extract", dataset, *work, *PAPER_OPTIONS, *extra_options, repeats=1
        )
    }
    times |= {
        stage: time_command(stage, *work, repeats=1) for stage in ("codebook", "train", "localize")
    }
    times["run, all current"] = time_command("run", *work)
    times |= {
        name: time_command(name, *work, repeats=1) for name in ("evaluate", "status", "report")
    }
    scoring = "--dataset", dataset, "--split", "val", "--results", directory / "work/results"
    times["evaluate --results"] = time_command("evaluate", *scoring)
    times["localize --draw"] = time_command(
        "localize", *work, "--draw", directory / "split", repeats=1
    )
    times["check"] = time_command("check", dataset, repeats=1)
    times |= {
        "info": time_command("info", model),
        "prune": time_command("prune", work[1]),
        "configs": time_command("configs"),
    }
    images = open_dataset(dataset).read("val")[: side // 8]
    paths = [annotation.image for annotation in images]
    times["localize --model"] = time_command("localize", "--model", model, *paths, repeats=1)
    times["localize --model --draw"] = time_command(
        "localize", "--model", model, *paths, "--draw", directory / "drawn", repeats=1
    )
    np.save(directory / "map.npy", scores := make_array_arguments(side)[0])
    times["search MAP"] = time_command("search", directory / "map.npy")
    x, y, weights = make_point_arguments(side * 250, side)
    np.savetxt(directory / "points", np.column_stack([x, y, weights > 0]), "%d")
    (directory / "weights").write_text("-1\n1\n")
    files = "--points", directory / "points", "--weights", directory / "weights"
    times["search --points"] = time_command("search", *files, "--size", f"{side}x{side}")
    times["best_box"] = time_second_call(api.best_box, scores)
    times["best_box_of_points"] = time_second_call(api.best_box_of_points, x, y, weights)
    quality = api.search.Sum(scores)
    times["search.several, 3 boxes"] = time_second_call(
        lambda: list(api.search.several(quality, 3))
    )
    times["search.maximise, sum + prior"] = time_second_call(
        api.search.maximise, quality + api.search.Prior(aspect=(1, 0.1))
    )
    times["load_model"] = time_second_call(api.load_model, model)
    detector, large_image = api.load_model(model), read_image(paths[0])[0]
    large_image = large_image.repeat(side // 500 + 1, 0).repeat(side // 500 + 1, 1)
    times["Model.localize"] = time_second_call(detector.localize, large_image)
    times["Model.evidence"] = time_second_call(detector.evidence, large_image, detector.classes[0])
    times["Model.save"] = time_second_call(detector.save, directory / "copy.npz")
    training_data = paths, [annotation.boxes for annotation in images]
    times["esslocal.train"] = time_second_call(api.train, *training_data, "object", "paper")
    times["esslocal.evaluate"] = time_second_call(api.evaluate, detector, *training_data)
    return times


def measure_commands(options):
    with tempfile.TemporaryDirectory(dir=options.out) as name:
        directory = Path(name)
        draw_dataset(directory / "drawn", images=30)
        small = _time_all_calls(directory / "drawn", directory / "small", 80)
        large = (
            _time_all_calls(options.voc, directory / "large", 4000, ["--classes", VOC2006_CLASSES])
            if options.voc
            else {}
        )
    rows = [
        [name, f"{seconds:.4g}", f"{large[name]:.4g}" if large else "not measured"]
        for name, seconds in small.items()
    ]
    note = (
        "Small: 30 drawn images, 10 to localize, an 80 × 80 map, 20,000 points. Large: the VOC2007 "
        "benchmark, 500 to localize, a 4,000 × 4,000 map, a million points. All cores."
    )
    print_table("Commands and functions", ["Call", "Small, s", "Large, s"], rows, note)


def measure_start_up(options):
    numpy = min(run_command(sys.executable, "-c", "import numpy").seconds for _ in range(9))
    times = {"import numpy": numpy, "esslocal --help": time_command("--help", repeats=9)}
    if options.voc:
        results = _write_random_detections(options)
        scoring = "evaluate", "--dataset", options.voc, "--split", "val", "--results", results
        times["evaluate, 100,000 detections"] = time_command(*scoring, repeats=5)
        shutil.rmtree(results)
        image, model = (
            options.runs[0].plan.test_samples[0].source,
            options.runs[0].work / "model.npz",
        )
        times["localize --model, one image"] = time_command(
            "localize", "--model", model, image, repeats=3
        )
    rows = [[name, f"{seconds:.3f}", f"{seconds / numpy:.1f}×"] for name, seconds in times.items()]
    print_table("Start-up", ["Command", "Seconds", "Against importing numpy"], rows)


def _write_random_detections(options):
    rng, ids = (
        np.random.default_rng(0),
        [annotation.id for annotation in options.runs[0].plan.test_samples],
    )
    (directory := options.out / "detections").mkdir(exist_ok=True)
    for label in VOC2006_CLASSES.split(","):
        boxes = np.sort(rng.integers(1, 400, (10_000, 2, 2)), axis=1).reshape(-1, 4)
        lines = (
            f"{id} {rng.random():.6f} {' '.join(map(str, box))}\n"
            for id, box in zip(rng.choice(ids, 10_000), boxes, strict=True)
        )
        (directory / f"comp3_det_val_{label}.txt").write_text("".join(lines))
    return directory
