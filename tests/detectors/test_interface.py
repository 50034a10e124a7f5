"""A family from another package works in every stage and command."""

import json
import subprocess
import sys

import pytest

import esslocal
from tests.commands import parse_metrics, run_cli


@pytest.fixture
def toy_config(tmp_path, monkeypatch):
    """The path of a toy config, with the family registered as `pip` would register it."""
    (dist_info := tmp_path / "toy-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[esslocal.families]\ntoy = tests.detectors.toy:Toy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "toy.toml").write_text('family = "toy"\nlevels = 6')
    return tmp_path / "toy.toml"


def test_a_toy_family_runs_the_five_stages_a_saved_model_and_the_report(
    toy_config, drawn, tmp_path
):
    work = "--work", tmp_path / "work"
    run_cli("extract", drawn, *work, "--config", toy_config, "--jobs", 1)
    assert "nothing to do for the toy family" in run_cli("codebook", *work).stderr
    run_cli("train", *work, "--jobs", 1)
    run_cli("localize", *work, "--jobs", 1)
    metrics = parse_metrics(run_cli("evaluate", *work, "--json"))
    assert metrics["mean"]["ap"] > metrics["baseline"]["mean"]["ap"] + 0.1

    model, draw_options = tmp_path / "work/model.npz", ("--draw", tmp_path / "drawn", "--evidence")
    rows = json.loads(
        run_cli("localize", "--model", model, drawn, "--format", "json", *draw_options).stdout
    )
    detections = esslocal.load_model(model).localize(rows[-1]["image"])
    assert [row["box"] for row in rows[-3:]] == detections.boxes.tolist()
    assert len(rows) == 90
    assert len(list(tmp_path.glob("drawn/*-evidence.jpg"))) == 30

    run_cli("report", *work)
    assert "levels" in (tmp_path / "work/report.html").read_text("utf-8")
    assert (
        "since levels changed" in run_cli("extract", *work, "--set", "levels=3", "--jobs", 1).stderr
    )
    error_output = run_cli("train", *work, "--set", "localizer.C=1", status=1).stderr
    assert "the toy family does not use localizer.C" in error_output


def test_settings_and_status_import_no_numba_torch_or_sklearn(finished):
    code = f"""
import sys
from esslocal.cli import main
for arguments in ["--help"], ["configs"], ["status", "--work", {str(finished)!r}]:
    main(arguments, standalone_mode=False)
assert not {{"numba", "torch", "sklearn"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
