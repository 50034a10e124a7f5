import json
import shutil
import signal
from collections import Counter

import pytest

from esslocal.pipeline import cache, scheduling
from scripts.runs import start_esslocal, stop_process
from tests.commands import build_config_options, parse_metrics, run_cli

GRID_OPTIONS = "--grid", "localizer.C=0.01,1000", "--seeds", 2


def run_sweep(dataset, work, *options, status=0):
    options = *build_config_options(), "--jobs", 1, "--json", *options
    return run_cli("sweep", dataset, "--work", work, *options, status=status)


def count_cache_entries(work):
    return Counter(path.name.partition("-")[0] for path in work.glob("cache/*-*[0-9a-f]"))


def list_scores(rows):
    return [(row["settings"], row["mean_ap"], row["std_ap"], row["difference"]) for row in rows]


@pytest.fixture(scope="module")
def study(drawn, tmp_path_factory):
    """The directory and the table of a finished sweep, which tests must not modify."""
    directory = tmp_path_factory.mktemp("study")
    return directory, parse_metrics(run_sweep(drawn, directory, *GRID_OPTIONS))


def test_a_sweep_equals_single_runs_and_shares_their_stages(study, finished):
    directory, rows = study
    assert [(row["settings"], row["run_count"]) for row in rows] == [
        ({"localizer.C": 0.01}, 2),
        ({"localizer.C": 1000}, 2),
    ]
    model_path = directory / "runs/localizer.C=1000,seed=0/model.npz"
    assert model_path.read_bytes() == (finished / "model.npz").read_bytes()
    assert [row["chosen"] for row in rows] == [
        row is max(rows, key=lambda row: row["mean_ap"]) for row in rows
    ]
    # Descriptors once, training and test words once per seed, and detections once per run.
    assert count_cache_entries(directory)["images"] == 1 + 2 * 2 + 4


def test_compare_reads_sweeps_runs_and_results_files(study, finished, drawn, tmp_path):
    directory, rows = study
    plot_path, results = tmp_path / "curves.pdf", finished / "results"
    result = run_cli("compare", directory, finished, results, "--json", "--plot", plot_path)
    *sweep_rows, results_row = parse_metrics(result)
    assert list_scores(sweep_rows) == list_scores(rows)
    assert "counts once" in result.stderr
    assert results_row["mean_ap"] == rows[1]["runs"][0]["ap"]
    assert b"/Type3" not in plot_path.read_bytes()

    assert "--dataset" in run_cli("compare", results, status=1).stderr
    other_results = directory / "runs/localizer.C=1000,seed=1/results"
    options = "--dataset", drawn, "--name", "theirs", "--name", "theirs", "--json"
    (row,) = parse_metrics(run_cli("compare", results, other_results, *options))
    assert (row["name"], row["std_ap"]) == ("theirs", rows[1]["std_ap"])


@pytest.mark.parametrize("write_count", [1, 13])
def test_an_interrupted_sweep_resumes_to_the_same_table(
    study, drawn, tmp_path, monkeypatch, write_count
):
    write_shard, remaining_writes = cache.write_shard, [None] * write_count

    def write_shard_or_exit(*arguments):
        if not remaining_writes:
            raise SystemExit(9)
        remaining_writes.pop()
        write_shard(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_shard", write_shard_or_exit)
        run_sweep(drawn, tmp_path, *GRID_OPTIONS, status=9)
    rows = parse_metrics(run_cli("sweep", "--work", tmp_path, "--jobs", 1, "--json"))
    assert list_scores(rows) == list_scores(study[1])


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_sweep_of_concurrent_runs_resumes_to_the_same_table(study, drawn, tmp_path):
    options = "--work", tmp_path, *build_config_options(), *GRID_OPTIONS, "--jobs", 2
    with start_esslocal("sweep", drawn, *options) as process:
        next(line for line in process.stderr if "(1 of 4)" in line)
        stop_process(process, 0, signal.SIGKILL)
    rows = parse_metrics(run_cli("sweep", "--work", tmp_path, "--jobs", 1, "--json"))
    assert list_scores(rows) == list_scores(study[1])


def test_added_values_extend_a_sweep_and_failures_stop_no_other_run(
    study, drawn, tmp_path, monkeypatch
):
    directory, run_stages = shutil.copytree(study[0], tmp_path / "study"), scheduling.run_stages

    def run_stages_or_fail(plan, *arguments):
        if plan.config.localizer.C == 2:
            raise RuntimeError("diverged")
        return run_stages(plan, *arguments)

    monkeypatch.setattr(scheduling, "run_stages", run_stages_or_fail)
    result = run_sweep(drawn, directory, "--grid", "localizer.C=-1,2,3,1e3", status=1)
    assert [row["settings"]["localizer.C"] for row in parse_metrics(result)] == [0.01, 3, 1000]
    assert "finished with 3 errors" in result.stderr
    assert "failed localizer.C=2,seed=1: RuntimeError: diverged" in result.stderr
    assert result.stderr.count("train: running") == 2

    result = run_cli("report", "--work", directory)
    assert result.stderr.count("excluded") == 2
    assert "6 runs compared" in (directory / "report.html").read_text("utf-8")


def test_only_the_chosen_setting_is_tested_and_no_test_image_is_validated_on(data, tmp_path):
    lists, directory = data / "ImageSets/Main", tmp_path / "study"
    (lists / "val.txt").rename(lists / "test.txt")
    rows = parse_metrics(run_sweep(data, directory, *GRID_OPTIONS[:2], "--test-split", "test"))
    assert sorted((row["chosen"], bool(row["test"])) for row in rows) == [(0, 0), (1, 1)]
    (test_run,), validation_run = directory.glob("test/*"), next(directory.glob("runs/*"))
    test, validation = (
        json.loads(run_cli("status", "--work", path, "--json").stdout)
        for path in (test_run, validation_run)
    )
    assert sorted(validation["train"] + validation["test"]) == test["train"]
    assert test["test_split"] == "test"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "localizer.C=1,2", "--set", "localizer.C=3"], "varies localizer.C"),
        (["--grid", "seed=1,2", "--seeds", 2], "only one"),
        (["--test-split", "all"], "disjoint"),
        (["--plot", "curves.docx"], ".pdf"),
    ],
)
def test_conflicting_options_are_rejected_before_any_run(drawn, tmp_path, options, message):
    assert message in run_sweep(drawn, tmp_path, *options, status=1).stderr
    assert not (tmp_path / "runs").exists()
