"""The hits on `find`'s contact sheet serve as the examples of a later search."""

import json
import shutil
from pathlib import Path

import pytest

import esslocal
from esslocal.formats.results.hit_list import read_hit_list
from tests.commands import run_cli
from tests.retrieval.test_find import ground_truth as ground_truth
from tests.retrieval.test_find import run_find


def search(ground_truth, *options):
    return json.loads(run_find(ground_truth, "--format", "json", *options).stdout)


def format_example(row):
    return row["image"], ",".join(map(str, row["box"]))


def test_numbers_stand_for_their_boxes_even_after_the_sheet_is_replaced(ground_truth):
    rows = search(ground_truth, "--sheet", "hits.jpg", "--top", 10)
    expected = search(
        ground_truth,
        *("--like", *format_example(rows[1]), "--like", *format_example(rows[2])),
        *("--unlike", *format_example(rows[9])),
    )
    assert expected[:10] != rows
    options = "--like-hits", "hits.jpg", "2-3,2", "--unlike-hits", "hits.jpg", "#10"
    for _ in range(2):
        assert search(ground_truth, *options, "--sheet", "hits.jpg") == expected
    hits = read_hit_list(Path("hits.jpg"))
    assert [list(hits[number].box) for number in range(1, 11)] == [row["box"] for row in rows]
    assert len(hits) == len({(row["image"], *row["box"]) for row in rows + expected})


def test_hits_keep_their_class_and_move_with_the_collection(ground_truth):
    search(ground_truth, "--name", "red", "--draw", "drawn")
    for name in "photos", "drawn":
        shutil.move(name, Path("moved", name))
    options = "--like-hits", "moved/drawn/contact-sheet.jpg", "1", "--jobs", 1, "--format", "json"
    for names, expected in ((), "red"), (("--name", "rose"), "rose"):
        rows = json.loads(run_cli("find", "moved/photos", *options, *names).stdout)
        assert {row["class"] for row in rows} == {expected}


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--like-hits", "hits.jpg", "0"), 1, "has no hit 0; its hits are 1 to 3"),
        (("--like-hits", "hits.jpg", "1-999999999"), 1, "has no hit 4"),
        (("--like-hits", "hits.jpg", "3-1"), 2, "not a list of hit numbers"),
        (("--like-hits", "photos/0.png", "1"), 1, "is missing or damaged"),
        (("--like-hits", "hits.jpg", "1"), 1, "give them the same --name"),
        (("--like-hits", "hits.jpg", "1", "--unlike-hits", "hits.jpg", "1"), 1, "in both"),
    ],
)
def test_invalid_hits_are_rejected(ground_truth, options, status, message):
    search(ground_truth, "--name", "red", "--sheet", "hits.jpg", "--top", 3)
    assert message in run_find(ground_truth, *options, status=status).stderr


def test_a_replaced_sheet_is_rejected(ground_truth):
    search(ground_truth, "--sheet", "hits.jpg", "--top", 3)
    shutil.copy("photos/0.png", "hits.jpg")
    result = run_find(ground_truth, "--like-hits", "hits.jpg", "1", status=1)
    assert "changed since" in result.stderr


def test_a_hit_is_an_example_in_python(ground_truth):
    collection = esslocal.Collection("photos", jobs=1)
    hits = collection.find([("photos/0.png", ground_truth["photos/0.png"].boxes[0], "red")])
    expected = collection.find([(hits[1].image, hits[1].box, "red")])
    assert list(collection.find(hits[[1]])) == list(expected)
