"""Setting an attribute of a drafted box is an edit, but a tool's default attributes are not."""

import shutil

import pytest

from tests.formats.samples import OBJECTS_BY_IMAGE
from tests.inference.test_draft_identity import (
    CAT_OBJECT,
    DOG_OBJECT,
    EMU_OBJECT,
    create_dataset,
    draft_images,
    read_labels,
)

DRAFT_FILES = {
    "voc": "x.xml",
    "labelme": "x.json",
    "coco": "result.drafts.json",
    "cvat": "annotations.drafts.xml",
}
VOC_FLAGS = "<truncated>0</truncated>"
COCO_FLAGS = '"iscrowd": 0'
CVAT_BOX_END = 'ybr="40" z_order="0"/>'
CVAT_DECLARATION = (
    "<name>cat</name><attributes><attribute><name>fur</name>"
    "<default_value>short</default_value></attribute></attributes>"
)


def replace_text(path, replacements):
    text = path.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return text


def add_cvat_attribute(value):
    attribute = f'<attribute name="fur">{value}</attribute>'
    return {CVAT_BOX_END: f"{CVAT_BOX_END[:-2]}>{attribute}</box>"}


def create_modified_draft(root, format_name, replacements):
    """Draft `x`, and apply `replacements` to its file. Returns the file and its text."""
    create_dataset(root, format_name)
    draft_images(root, {"x": [CAT_OBJECT]})
    path = root / DRAFT_FILES[format_name]
    return path, replace_text(path, replacements)


@pytest.mark.parametrize(
    ("format_name", "replacements"),
    [
        ("voc", {"<difficult>0": "<difficult>1"}),
        ("voc", {"<truncated>0": "<truncated>1"}),
        ("voc", {VOC_FLAGS: "<occluded>1</occluded>"}),
        ("voc", {VOC_FLAGS: "<pose>Left</pose>"}),
        ("voc", {"<annotation>": '<annotation verified="yes">'}),
        ("labelme", {'"description": ""': '"description": "asleep"'}),
        ("labelme", {'      "flags": {}': '      "flags": {"occluded": true}'}),
        ("labelme", {'\n  "flags": {}': '\n  "flags": {"night": true}'}),
        ("coco", {COCO_FLAGS: '"iscrowd": 1'}),
        ("coco", {COCO_FLAGS: '"attributes": {"occluded": true}'}),
        ("cvat", {'occluded="0" xtl="1" ytl="2"': 'occluded="1" xtl="1" ytl="2"'}),
        ("cvat", {"<name>cat</name>": CVAT_DECLARATION, **add_cvat_attribute("long")}),
    ],
)
def test_an_attribute_makes_a_label(tmp_path, format_name, replacements):
    path, text = create_modified_draft(tmp_path, format_name, replacements)
    for _ in range(2):
        assert "x" in read_labels(tmp_path)
        assert draft_images(tmp_path, {"x": [DOG_OBJECT]}) == []
        assert path.read_text() == text


@pytest.mark.parametrize(
    ("format_name", "replacements"),
    [
        ("voc", {VOC_FLAGS: "<pose>Unspecified</pose><occluded>0</occluded>"}),
        ("labelme", {'"flags": {}': '"flags": {"occluded": false}, "attributes": {}'}),
        ("coco", {COCO_FLAGS: '"attributes": {"occluded": false, "rotation": 0.0}'}),
        ("cvat", {"<name>cat</name>": CVAT_DECLARATION, **add_cvat_attribute("short")}),
    ],
)
def test_default_attributes_leave_a_draft(tmp_path, format_name, replacements):
    create_modified_draft(tmp_path, format_name, replacements)
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE
    assert draft_images(tmp_path, {"x": [DOG_OBJECT]}) == ["x"]


def test_truncation_that_labelimg_derives_leaves_a_draft(tmp_path):
    create_dataset(tmp_path, "voc")
    draft_images(tmp_path, {"x": [("cat", (0, 5, 30, 40))]})
    replace_text(
        tmp_path / "x.xml",
        {"<score>0.5</score>": "<pose>Unspecified</pose>", "<truncated>0": "<truncated>1"},
    )
    assert draft_images(tmp_path, {"x": [DOG_OBJECT]}) == ["x"]


@pytest.mark.parametrize(
    ("format_name", "replacements"),
    [("coco", {COCO_FLAGS: '"attributes": {"fur": "long"}'}), ("cvat", add_cvat_attribute("long"))],
)
def test_a_value_with_no_known_default_is_kept_as_a_draft(tmp_path, format_name, replacements):
    path, _ = create_modified_draft(tmp_path, format_name, replacements)
    assert draft_images(tmp_path, {"x": [DOG_OBJECT], "y": [DOG_OBJECT]}) == ["y"]
    assert "long" in path.read_text()
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE


def test_an_unedited_export_does_not_displace_an_attribute(tmp_path):
    path, _ = create_modified_draft(tmp_path, "coco", {})
    shutil.copy(path, tmp_path / "export.json")
    replace_text(path, {COCO_FLAGS: '"attributes": {"occluded": true}'})
    for _ in range(2):
        assert draft_images(tmp_path, {"x": [DOG_OBJECT], "y": [DOG_OBJECT]}) == ["y"]
        assert '"occluded": true' in path.read_text()


def test_only_an_attribute_of_an_added_class_reviews_it(tmp_path):
    path = create_dataset(tmp_path, "voc") / "002.xml"
    draft_images(tmp_path, {"002": [EMU_OBJECT]}, ["emu"], added_classes=["emu"])
    replace_text(path, {"<name>dog</name>": "<name>dog</name><occluded>1</occluded>"})
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE
    replace_text(path, {"<truncated>0": "<truncated>1"})
    assert draft_images(tmp_path, {"002": []}, ["emu"], added_classes=["emu"]) == []
    assert EMU_OBJECT in read_labels(tmp_path)["002"]
