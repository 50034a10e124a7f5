import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import CLI_COMMAND, parse_metrics, run_cli


def trace_imports(*arguments):
    """Run a command in a new process. Return its imported modules and its standard output."""
    command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], *arguments]
    process = subprocess.run(
        command,
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"NUMBA_DEBUG_CACHE": "1"},
    )
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}, process.stdout


def test_commands_import_only_the_modules_they_need(drawn, finished):
    assert "numpy" not in trace_imports("--help")[0]
    assert "numba" not in trace_imports("evaluate", "--work", finished)[0]
    localize_arguments = (
        "localize",
        "--model",
        finished / "model.npz",
        min(drawn.glob("JPEGImages/*")),
    )
    trace_imports(*localize_arguments)
    modules, output = trace_imports(*localize_arguments)
    assert "sklearn" not in modules
    assert "data loaded" in output
    assert "data saved" not in output


@pytest.mark.parametrize("output_format", ["csv", "json", "coco"])
def test_every_output_format_gives_the_metrics_of_the_run(drawn, finished, tmp_path, output_format):
    image_ids = (drawn / "ImageSets/Main/val.txt").read_text().split()
    images = [drawn / f"JPEGImages/{image_id}.jpg" for image_id in image_ids]
    output = tmp_path / f"out.{output_format.replace('coco', 'json')}"
    options = "--format", output_format, "-o", output, "--jobs", 1
    run_cli("localize", "--model", finished / "model.npz", *images, *options)
    metrics = parse_metrics(
        run_cli("evaluate", "--dataset", drawn, "--split", "val", "--results", output, "--json")
    )
    assert (
        metrics["classes"]
        == parse_metrics(run_cli("evaluate", "--work", finished, "--json"))["classes"]
    )


def test_drawing_replaces_no_file_and_an_unreadable_image_fails_at_the_end(
    drawn, finished, tmp_path
):
    image = min(drawn.glob("JPEGImages/*"))
    for directory in ("a", "b"):
        (tmp_path / directory).mkdir()
        shutil.copy(image, tmp_path / directory / "x.jpg")
    (tmp_path / "a/bad.jpg").touch()
    arguments = "--format", "json", "--draw", tmp_path / "b", "--evidence"
    result = run_cli("localize", "--model", finished / "model.npz", tmp_path, *arguments, status=1)
    assert "bad.jpg" in result.stderr
    assert len({row["image"] for row in json.loads(result.stdout)}) == 2
    assert len(list(tmp_path.glob("b/*"))) == 5
    assert (tmp_path / "b/x.jpg").read_bytes() == image.read_bytes()


def test_a_run_can_be_drawn_and_reported(work, finished, tmp_path):
    run_cli("localize", "--work", work, "--draw", tmp_path / "drawn")
    assert len(list(tmp_path.glob("drawn/*.jpg"))) == 10
    run_cli("report", "--work", work, "--work", finished)
    assert finished.name in (work / "report.html").read_text("utf-8")


def test_classes_without_results_are_reported(drawn, work):
    results_file = min(work.glob("results/*"))
    results_file.rename(results_file.with_name("comp3_det_val_typo.txt"))
    result = run_cli(
        "evaluate", "--dataset", drawn, "--results", work / "results", "--format", "latex"
    )
    assert f"no results file, so not scored: {results_file.stem.split('_')[-1]}" in result.stderr
    assert "no objects, so no AP: typo" in result.stderr
    assert "% Protocol: voc" in result.stdout


def test_a_printed_config_round_trips(tmp_path):
    config_names = {line.split()[0] for line in run_cli("configs").stdout.splitlines()}
    assert config_names >= {"classic", "deep", "deep-pooled", "paper", "talk"}
    (tmp_path / "mine.toml").write_text(text := run_cli("configs", "classic", "--all").stdout)
    assert run_cli("configs", tmp_path / "mine.toml", "--all").stdout == text


def test_check_lists_the_splits(drawn):
    assert "train" in run_cli("check", drawn).stdout


def test_output_is_utf8_in_any_locale(data):
    xml_path = min(data.glob("Annotations/*"))
    xml_path.write_bytes(xml_path.read_bytes().replace(b"<name>", "<name>猫".encode()))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "猫" in subprocess.check_output([*CLI_COMMAND, "check", data], env=environment).decode()


def test_shell_completion():
    completion_variables = {
        "_ESSLOCAL_COMPLETE": "bash_complete",
        "COMP_WORDS": "esslocal run --config cl",
        "COMP_CWORD": "3",
    }
    assert (
        subprocess.check_output(CLI_COMMAND, env=os.environ | completion_variables, text=True)
        == "plain,classic\n"
    )


@pytest.mark.parametrize(
    "arguments",
    [["localize"], ["evaluate"], ["search"], ["train"], ["run", "--work", "x", "--jobs", "0"]],
)
def test_a_usage_error_exits_with_status_2(arguments):
    assert "Usage:" in run_cli(*arguments, status=2).stderr


def test_an_unwritable_kernel_cache_is_disabled(tmp_path):
    (tmp_path / "file").touch()
    program = "import esslocal; print(esslocal.best_box([[-1]]).box)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file")}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        == "(0, 0, 1, 1)\n"
    )
