import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.commands import parse_metrics, run_cli

UNWEIGHTED_OPTIONS = "--points points --size 9x5"
POINT_OPTIONS = f"{UNWEIGHTED_OPTIONS} --weights weights"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = np.full((9, 12), -1.0)
    scores[1:4, 2:5], scores[7, 9] = 2, 5
    np.save("map.npy", scores)
    np.save("probabilities.npy", 1 / (1 + np.exp(-scores)))
    np.save("mask.npy", [[1, 0]])
    Path("points").write_text("1 1 0\n3 2 1\n5 2 2\n7 3 0\n")
    Path("weights").write_text("1\n2\n-4\n")
    Path("pyramid").write_text("0\n0\n-4\n" + "1\n0\n0\n" + "0\n" * 6 + "0\n2\n0\n")
    Path("counts").write_text("1\n1\n0\n")
    Path("patterns").write_text(
        json.dumps(
            [{"words": [2, 0], "weight": 9, "relations": [{"first": 0, "second": 1, "dx": [0, 9]}]}]
        )
    )


@pytest.mark.parametrize(
    ("arguments", "score", "box"),
    [
        ("map.npy", 18, [2, 1, 5, 4]),
        ("map.npy --max-size 1x1", 5, [9, 7, 10, 8]),
        ("map.npy --aspect 3,0.01", 6, [2, 1, 5, 2]),
        ("map.npy --min-aspect 1.5 --max-aspect 2", 12, [2, 1, 5, 3]),
        ("map.npy --shape circle", 18, [2, 1, 5, 4]),
        ("map.npy --shape ellipse", 18, [2, 1, 5, 4]),
        ("map.npy --shape rotated --angles 0,45", 18, [2, 1, 5, 4]),
        ("map.npy --shape mask --mask mask.npy", 18, [2, 1, 8, 4]),
        ("map.npy --score density --min-size 3x3", 2, [2, 1, 5, 4]),
        ("map.npy --ring map.npy --theta 0", 18, [2, 1, 5, 4]),
        ("map.npy --truth 9,7,10,8", 19, [2, 1, 5, 4]),
        ("map.npy --steps 1e5", 18, [2, 1, 5, 4]),
        ("probabilities.npy --score probability", 18, [2, 1, 5, 4]),
        (POINT_OPTIONS, 3, [1, 1, 4, 3]),
        (f"{POINT_OPTIONS} --score binary", 3, [1, 1, 4, 3]),
        (f"{POINT_OPTIONS} --patterns patterns", 9, [1, 1, 8, 4]),
        (f"{UNWEIGHTED_OPTIONS} --weights pyramid --levels 2", 3, [1, 1, 4, 3]),
        (f"{UNWEIGHTED_OPTIONS} --weights counts --score intersection", 1, [1, 1, 4, 3]),
        (f"{UNWEIGHTED_OPTIONS} --weights counts --score exp-chi2", 1, [1, 1, 4, 3]),
    ],
)
def test_each_quality_function(arguments, score, box):
    [result] = parse_metrics(
        run_cli("search", *shlex.split(arguments), "--format", "json", "--draw", "out.png")
    )
    assert (result["score"], result["box"]) == (pytest.approx(score), box)
    assert Path("out.png").stat().st_size


def test_several_boxes_in_the_ess_format():
    lines = run_cli("search", "map.npy", "--boxes", 3).stdout.splitlines()
    assert [list(map(float, line.split())) for line in lines] == [[18, 2, 1, 4, 3], [5, 9, 7, 9, 7]]


def test_a_stack_and_several_files_name_the_source_of_each_result():
    scores = np.load("map.npy")
    np.save("stack.npy", [scores, scores[::-1]])
    rows = parse_metrics(run_cli("search", "stack.npy", "map.npy", "--format=json", "--draw=out"))
    assert [(row["file"], row["index"], row["box"]) for row in rows] == [
        ("stack.npy", 0, [2, 1, 5, 4]),
        ("stack.npy", 1, [2, 5, 5, 8]),
        ("map.npy", None, [2, 1, 5, 4]),
    ]
    assert sorted(path.stem for path in Path("out").iterdir()) == [
        "search_map",
        "search_stack_0",
        "search_stack_1",
    ]
    assert run_cli("search", "stack.npy", "--ring=stack.npy", "--theta=0").stdout.splitlines() == [
        "18 2 1 4 3 stack.npy[0]",
        "18 2 5 4 7 stack.npy[1]",
    ]
    result = run_cli("search", *POINT_OPTIONS.split(), "--points", "points")
    assert result.stdout == "3 1 1 3 2 points\n" * 2


def test_an_invalid_input_among_several_is_skipped_and_named():
    np.save("stack.npy", [np.ones((5, 5)) * np.nan, np.ones((5, 5))])
    result = run_cli("search", "gone.npy", "stack.npy", status=1)
    assert result.stdout == "25 0 0 4 4 stack.npy[1]\n"
    assert "skipped gone.npy" in result.stderr
    assert "skipped stack.npy[0]: scores must not be NaN" in result.stderr
    assert run_cli("search", "stack.npy", "--max-aspect=0", status=1).stderr.count("\n") == 1


def test_pyramid_result_is_close_to_that_of_the_original_ess(shared):
    file_options = (
        "--points",
        shared / "ess-examples/car.clst",
        "--weights",
        shared / "ess-examples/car-l2.weight",
    )
    score, *box = map(
        float, run_cli("search", *file_options, "--size", "151x101", "--levels", 2).stdout.split()
    )
    assert score == pytest.approx(1.6914, rel=0.1)
    assert box == pytest.approx([33, 55, 115, 77], abs=6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("map.npy --min-size 99x1", "no box is allowed"),
        ("--points points --size 2x2 --weights weights", "points: the point at (3, 2)"),
        (f"{POINT_OPTIONS} --levels 2", "5 equal blocks"),
        ("gone.npy", "gone.npy"),
    ],
)
def test_invalid_input_is_reported(arguments, message):
    assert message in run_cli("search", *shlex.split(arguments), status=1).stderr
