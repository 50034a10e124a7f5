"""A corrupted file gives finite values or a one-line `InputError`, never another exception."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.formats.results.writer import open_writer
from esslocal.formats.search_inputs.ess import read_points, read_weights
from esslocal.utils.errors import InputError
from tests.formats.samples import IMAGE_SIZE, fuzz_settings, write_dataset, write_file

FUZZ_TOKENS = [
    *" \t\r\n\0,;\"'-./<>[]{}:#&*!²",
    "nan",
    "inf",
    "1e999",
    "9" * 30,
    "..",
    "null",
    "\ufeff",
]
INSERTION_STRATEGY = st.sampled_from(FUZZ_TOKENS).map(str.encode) | st.binary(max_size=3)
EDIT_STRATEGY = st.lists(
    st.tuples(st.integers(0, 2000), st.integers(0, 4), INSERTION_STRATEGY), min_size=1, max_size=3
)


def assert_handles_corruption(path, original, read_arrays):
    @fuzz_settings
    @given(EDIT_STRATEGY)
    def check_edits(edits):
        content = original
        for offset, length, insertion in edits:
            offset %= len(content) + 1
            content = content[:offset] + insertion + content[offset + length :]
        write_file(path, content)
        try:
            is_handled = all(np.isfinite(array).all() for array in read_arrays())
        except InputError as error:
            is_handled = len(str(error).splitlines()) == 1
        assert is_handled

    check_edits()


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("voc", "Annotations/001.xml"),
        ("voc", "ImageSets/Main/train.txt"),
        ("voc2006", "Annotations/001.txt"),
        ("flat coco", "result.json"),
        ("flat yolo", "001.txt"),
        ("flat yolo", "classes.txt"),
        ("ultralytics", "data.yaml"),
        ("flat labelme", "001.json"),
        ("flat cvat", "annotations.xml"),
        ("flat label studio", "export.json"),
        ("flat csv", "boxes.csv"),
    ],
)
def test_corrupted_annotations(tmp_path, layout, file):
    path = write_dataset(tmp_path, layout) / file
    assert_handles_corruption(
        path,
        path.read_bytes(),
        lambda: [annotation.boxes for annotation in open_dataset(tmp_path).read("all")],
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("comp3_det_val_dog.txt", "002 0.5 1 2 9 20\nmy photo.v2 -2 4 5 5 6\n"),
        ("a.csv", "image,class,score,left,top,right,bottom\n" + "002.png,dog,0.5,0,1,9,20\n" * 3),
        ("a.json", json.dumps([{"image": "002", "class": "a", "score": 1, "box": [0, 1, 2, 3]}])),
    ],
)
def test_corrupted_results(tmp_path, name, content):
    dataset = open_dataset(write_dataset(tmp_path / "set", "voc"))

    def read_arrays():
        detections, _ = read_results(tmp_path / name, "val", dataset, dataset.read("val"))
        return detections.scores, detections.boxes

    assert_handles_corruption(tmp_path / name, content.encode(), read_arrays)


def test_corrupted_points_and_weights(tmp_path):
    path = tmp_path / "numbers"
    assert_handles_corruption(path, b"1 2 3\n40 50 60\n", lambda: read_points(path))
    assert_handles_corruption(path, b"0.5\n-2e-3\n", lambda: [read_weights(path).clip(0)])


@fuzz_settings
@given(st.text("ab '\"=-@,;é", min_size=1).filter(lambda text: text == " ".join(text.split())))
def test_class_names_round_trip_through_csv(tmp_path, label):
    dataset = open_dataset(write_dataset(tmp_path / "set", "voc"))
    with open_writer("csv", tmp_path / "a.csv", [label], {}) as write_detections:
        write_detections(tmp_path / "002.png", IMAGE_SIZE, Detections.of(label, [1], [0, 0, 1, 1]))
    assert read_results(tmp_path / "a.csv", "val", dataset, [])[1] == [label]
