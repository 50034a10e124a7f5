"""Every command that takes `--jobs` runs with two worker processes, which pickles its work."""

import pytest

from esslocal.cli import main
from esslocal.pipeline import cache, workers
from tests.commands import build_config_options, read_result_files, run_cli
from tests.retrieval.colours import ColourExtractor


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """A single chunk would run in the main process."""
    monkeypatch.setattr(workers, "_BATCH_SIZE", 3)
    monkeypatch.setattr(cache, "CHUNK_SIZE_RANGE", (3, 3))


def test_each_command_runs_with_two_workers(drawn, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("esslocal.retrieval.collection.PatchExtractor", ColourExtractor)
    work, images, model = tmp_path / "work", tmp_path / "images", finished / "model.npz"
    (drawn / "JPEGImages").copy(images)
    example = "--like", min(images.iterdir()), "20,20,90,90"
    commands = [
        ("extract", drawn, "--work", work, *build_config_options()),
        ("codebook", "--work", work),
        ("train", "--work", work),
        ("localize", "--work", work, "--draw", tmp_path / "split", "--evidence"),
        ("evaluate", "--work", work),
        ("run", drawn, "--work", tmp_path / "run", *build_config_options()),
        (
            "sweep",
            drawn,
            "--work",
            tmp_path / "sweep",
            *build_config_options(),
            "--grid=localizer.C=1",
        ),
        ("localize", "--model", model, images, "--draw", tmp_path / "files", "--shape", "circle"),
        ("find", images, *example, "--cache", tmp_path / "index"),
        ("prelabel", images, "--model", model),
    ]
    for arguments in commands:
        run_cli(*arguments, "--jobs", 2)
    assert (
        read_result_files(work)
        == read_result_files(tmp_path / "run")
        == read_result_files(finished)
    )
    assert len([*tmp_path.glob("split/*")]) == 20
    assert {arguments[0] for arguments in commands} == {
        name
        for name, command in main.commands.items()
        if any(option.name == "jobs" for option in command.params)
    }
