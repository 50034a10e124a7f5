"""Generate a small dataset, run all five stages on it, and draw the detections."""

import shutil
from pathlib import Path

from esslocal.formats.synthetic import draw_dataset
from scripts.runs import run_esslocal

DEMO_DIRECTORY = Path("work/demo")
DEMO_OPTIONS = (
    "--config=classic",
    "--set=data.longest=256",
    "--set=dense.steps=200",
    "--set=refiner.steps=120",
)
"""Synthetic objects are easy, so small images and a short schedule suffice."""

if __name__ == "__main__":
    if not (DEMO_DIRECTORY / "data/ImageSets").exists():
        draw_dataset(DEMO_DIRECTORY / "data", images=60)
    print(
        run_esslocal(
            "run",
            DEMO_DIRECTORY / "data",
            "--work",
            DEMO_DIRECTORY / "run",
            *DEMO_OPTIONS,
            quiet=False,
        ).output
    )
    shutil.rmtree(DEMO_DIRECTORY / "pictures", ignore_errors=True)
    run_esslocal(
        "localize", "--work", DEMO_DIRECTORY / "run", "--draw", DEMO_DIRECTORY / "pictures"
    )
    print(f"The model is {DEMO_DIRECTORY / 'run/model.npz'}.")
    print(f"The images with its detections are in {DEMO_DIRECTORY / 'pictures'}.")
