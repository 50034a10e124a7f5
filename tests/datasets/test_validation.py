import numpy as np
import pytest
import tifffile

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.file_usage import NO_SPLIT_REASON
from esslocal.datasets.validation import validate_dataset
from tests.formats.samples import make_voc_xml, write_dataset, write_file, write_image


def test_a_valid_dataset_is_counted(tmp_path):
    report = validate_dataset(open_dataset(write_dataset(tmp_path, "coco")))
    assert report.object_counts == {"cat": {"train": 1, "val": 1}, "dog": {"train": 1, "val": 1}}
    assert report.ok
    assert report.render_text().endswith("No problems found.")


def test_every_problem_is_listed_with_its_file(tmp_path):
    write_dataset(tmp_path, "voc")
    invalid_objects = [("CAT", (30, 5, 10, 20)), ("cat", (-1, 0, 9, 9)), ("cat", (200, 0, 210, 9))]
    write_file(
        tmp_path / "Annotations/001.xml", make_voc_xml(invalid_objects).replace(">61<", ">60<")
    )
    write_file(tmp_path / "Annotations/002.xml", "<annotation>")
    write_file(tmp_path / "JPEGImages/003.png", "")
    (tmp_path / "JPEGImages/my photo.v2.png").unlink()
    write_image(tmp_path / "JPEGImages/new.png")
    write_file(tmp_path / "ImageSets/Main/train.txt", "001\n002\n003\nnew")
    write_file(tmp_path / "ImageSets/Main/test.txt", "gone")

    report = validate_dataset(open_dataset(tmp_path))
    expected = {
        "Annotations with no image": "my photo.v2.xml",
        "Shared ids": "002: in both train and val",
        "Unreadable annotations": "002.xml",
        "Unreadable images": "003.png",
        "Unreadable split lists": "test.txt, line 1",
        "Boxes past the edge (clipped for training)": "object 2",
        "Boxes with no area in the image (excluded from training)": "object 3",
        "Boxes with swapped corners (ordered)": "object 1",
        "Other spellings": "'CAT' is read as 'cat'",
        "Wrong sizes": "says 97x60, but the image is 97x61",
    }
    assert [problem.kind for problem in report.problems] == list(expected)
    assert all(expected[problem.kind] in problem.message for problem in report.problems)
    assert all(problem.message in report.render_text() for problem in report.problems)
    assert not report.ok


def test_annotations_in_no_split_are_reported(tmp_path):
    write_file(write_dataset(tmp_path, "yolo") / "labels/train/orphan.txt", "0 .5 .5 .1 .1")
    write_image(tmp_path / "images/loose.png")
    write_file(tmp_path / "labels/loose.txt", "")
    problems = validate_dataset(open_dataset(tmp_path)).problems
    assert [(problem.kind, problem.message.rpartition("/")[2]) for problem in problems] == [
        ("Excluded, as label files whose image is missing", "orphan.txt"),
        (f"Excluded, {NO_SPLIT_REASON}", "loose.png"),
        (f"Excluded, {NO_SPLIT_REASON}", "loose.txt"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"planarconfig": "separate"}, "images with 5 bands"), ({}, "only the first of 5 pages")],
)
def test_unread_bands_and_pages_are_problems(tmp_path, options, message):
    values = np.random.default_rng(0).integers(0, 256, (5, 61, 97), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", **options)
    write_file(tmp_path / "a.xml", make_voc_xml([("cat", (3, 5, 40, 31))]))
    text = validate_dataset(open_dataset(tmp_path)).render_text()
    assert message in text
    assert "No problems found" not in text
