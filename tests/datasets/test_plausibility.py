"""Implausible readings are reported by `check` and by a run, in every format."""

import pytest
from PIL import Image

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.selection import select_data, select_scored
from esslocal.datasets.validation import validate_dataset
from esslocal.utils.errors import InputError
from tests.formats.label_writers import LABEL_FORMATS, write_labels
from tests.formats.samples import write_image

CAT = ("cat", (3, 5, 40, 31))


def create_dataset(root, format_name, *object_lists):
    objects_by_name = {f"{index}.png": objects for index, objects in enumerate(object_lists)}
    write_labels(root, format_name, objects_by_name)
    for seed, name in enumerate(objects_by_name):
        write_image(root / "images" / name, seed)
    return open_dataset(root, empty_images="background")


@pytest.mark.parametrize("format_name", ["voc", "yolo", "labelme", "coco", "cvat", "label studio"])
def test_fractions_read_as_pixels_stop_every_command(tmp_path, format_name):
    origin = int(format_name == "voc")
    objects = [("cat", (0.2 - origin, 0.3 - origin, 0.6, 0.9))]
    dataset = create_dataset(tmp_path, format_name, objects, objects)
    report = validate_dataset(dataset)
    assert "Boxes under a pixel" in report.render_text()
    assert not report.ok
    with pytest.raises(InputError, match="most boxes are under a pixel"):
        select_data(dataset, test="none")
    with pytest.raises(InputError, match="most boxes are under a pixel"):
        select_scored(dataset, "all")


def test_a_few_thin_boxes_are_a_warning(tmp_path):
    dataset = create_dataset(tmp_path, "coco", [CAT], [CAT, ("cat", (5, 5, 5.5, 20))])
    report = validate_dataset(dataset)
    assert report.ok
    for text in (report.render_text(), *select_data(dataset, test="none").list_warnings()):
        assert "image 1, object 2 (0.5x15)" in text


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
def test_a_dataset_with_no_objects_is_reported(tmp_path, format_name):
    dataset = create_dataset(tmp_path, format_name, [], [])
    assert "No objects" in validate_dataset(dataset).render_text()


def test_only_a_blank_image_with_objects_is_reported(tmp_path):
    dataset = create_dataset(tmp_path, "voc", [CAT], [CAT], [CAT], [])
    image = Image.new("L", (97, 61), 9)
    for index in (1, 3):
        image.save(tmp_path / f"images/{index}.png")
    image.putpixel((20, 20), 20)
    image.save(tmp_path / "images/2.png")
    problems = validate_dataset(dataset).problems
    assert [problem.message for problem in problems if "one colour" in problem.kind] == ["1"]
    assert any(
        "one colour: 1;" in note for note in select_data(dataset, test="none").list_warnings()
    )
