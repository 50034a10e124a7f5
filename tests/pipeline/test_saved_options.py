"""The options that a work directory saves from one command to the next."""

import json
import re

import pytest

from tests.commands import run_cli, run_pipeline


def read_status(work):
    return json.loads(run_cli("status", "--work", work, "--json").stdout)


@pytest.mark.parametrize("first_options", [["--test-split", "val"], ["--train-split", "train"]])
def test_another_test_split_keeps_the_training_split_and_the_model(data, tmp_path, first_options):
    split_directory, work = data / "ImageSets/Main", tmp_path / "work"
    train_ids, val_ids = (
        (split_directory / f"{name}.txt").read_text().split() for name in ("train", "val")
    )
    (split_directory / "val.txt").write_text("\n".join(val_ids[:5]))
    (split_directory / "test.txt").write_text("\n".join(val_ids[5:]))
    (split_directory / "trainval.txt").write_text("\n".join(train_ids + val_ids[:5]))
    run_pipeline(data, work, extra=first_options)
    model = (work / "model.npz").read_bytes()
    assert "train: current" in run_cli("run", "--work", work, "--test-split", "test").stderr
    assert (work / "model.npz").read_bytes() == model
    status = read_status(work)
    assert (status["train_split"], status["test_split"]) == ("train", "test")


@pytest.mark.parametrize("command", ["evaluate", "localize", "train"])
def test_a_failed_command_stores_no_setting(work, command):
    expected = read_status(work)
    run_cli(command, "--work", work, "--set", "features.surf.words=7", status=1)
    assert read_status(work) == expected


def test_a_failure_in_a_later_stage_stores_no_setting(work):
    expected = read_status(work)
    result = run_cli(
        "run", "--work", work, "--set=features.surf.threshold=1e12", "--jobs", 1, status=1
    )
    assert "extract: done" in result.stderr
    assert read_status(work) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "--work", "a", "--work", "b"],
        ["run", "--work", "a", "--classes", "cat", "--classes=dog"],
        ["localize", "--model", "a.npz", "--model", "b.npz", "images"],
    ],
)
def test_a_repeated_single_value_option_is_a_usage_error(arguments):
    assert "takes one value, but was given 2 times" in run_cli(*arguments, status=2).stderr


@pytest.mark.parametrize("change", ["setting", "test annotation"])
def test_a_stale_report_is_deleted(data, work, change):
    run_pipeline(data, work)
    run_cli("report", "--work", work)
    run_pipeline(data, work)
    assert (work / "report.html").exists()
    if change == "setting":
        run_pipeline(data, work, "localizer.C=5")
    else:
        image_id = (data / "ImageSets/Main/val.txt").read_text().split()[0]
        xml_path = data / f"Annotations/{image_id}.xml"
        xml_path.write_text(re.sub(r"<xmin>\d+", "<xmin>2", xml_path.read_text()))
        run_pipeline(data, work)
    assert not (work / "report.html").exists()
