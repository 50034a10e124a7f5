"""`localize --classes`, and `--min-score` with a threshold per class."""

import json

import pytest

from esslocal.cli.min_score import _parse_thresholds
from tests.commands import run_cli


@pytest.fixture(scope="module")
def run_localize(finished, drawn):
    images = sorted(drawn.glob("JPEGImages/*"))[-3:]
    arguments = "localize", "--model", finished / "model.npz", *images, "--jobs", 1
    return lambda *options, status=0: run_cli(*arguments, *options, status=status)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["-inf"], {"*": float("-inf")}),
        (["0.3, cat = 0.5", "dog=-1"], {"*": 0.3, "cat": 0.5, "dog": -1}),
        (["cat=0.5,0.3"], {"*": 0.3, "cat": 0.5}),
        (["tabby, tabby cat=1,7=2,a=b=3"], {"tabby, tabby cat": 1, "7": 2, "a=b": 3}),
    ],
)
def test_thresholds_are_parsed(values, expected):
    assert _parse_thresholds(None, None, values) == expected


@pytest.mark.parametrize("text", ["", "cat", "cat=", "=1", "0,5", "cat=0,5", "a=x,b=1", "a=1,a=2"])
def test_malformed_thresholds_are_usage_errors(run_localize, text):
    assert "--min-score" in run_localize("--min-score", text, status=2).stderr


def test_classes_and_thresholds_filter_the_rows(run_localize):
    def read_rows(*options):
        return json.loads(run_localize("--format", "coco", *options).stdout)

    rows = read_rows("--min-score", "-inf")
    _, first, second = sorted({row["category_name"] for row in rows})
    threshold = max(row["score"] for row in rows if row["category_name"] == first)
    expected = [
        row
        for row in rows
        if row["category_name"] == second
        or (row["category_name"], row["score"]) == (first, threshold)
    ]
    options = "--classes", f"{second}, {first.upper()}", f"--min-score=-inf,{first}={threshold}"
    assert read_rows(*options) == expected


def test_counts_list_only_the_selected_classes(run_localize):
    lines = run_localize("--classes", "dice", "--format", "counts").stdout.splitlines()
    assert [line.split(",")[-2] for line in lines] == ["class", "dice", "dice", "dice"]


@pytest.mark.parametrize("option", ["--classes=cat", "--min-score=cat=1"])
def test_an_unknown_class_is_rejected_before_any_output(run_localize, option):
    result = run_localize(option, status=1)
    assert "no class 'cat'; choose among" in result.stderr
    assert not result.stdout
