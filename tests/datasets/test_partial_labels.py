"""Images that are not labelled yet, and classes that only new images are labelled for."""

import json
import os
import shlex
from dataclasses import replace

import pytest

from esslocal import config
from esslocal.boxes import Detections
from esslocal.datasets.dataset import Dataset, open_dataset
from esslocal.datasets.selection import select_data
from esslocal.datasets.validation import validate_dataset
from esslocal.formats.annotations.image_matching import AmbiguousLabelsError
from esslocal.inference.drafts import Drafts, write_drafts
from esslocal.scoring.evaluate import evaluate
from tests.formats.samples import (
    IMAGE_SIZE,
    make_label_studio_region,
    make_voc_xml,
    make_yolo_text,
    write_file,
    write_image,
)

OBJECT_BOX = (3, 5, 40, 31)
EXPORT_LAYOUTS = [
    "cvat",
    "cvat coco",
    "cvat voc",
    "cvat yolo",
    "cvat ultralytics",
    "label studio coco",
]


def write_task(root, layout, pattern, names=None):
    """Write one image per character of `pattern`: `x` has a box and `.` has none."""
    names = names or [f"im{index:02}" for index in range(len(pattern))]
    objects = {
        name: [("cat", OBJECT_BOX)] * (mark == "x")
        for name, mark in zip(names, pattern, strict=True)
    }
    directory = "obj_train_data" if layout == "cvat yolo" else "images/train"
    for seed, name in enumerate(names):
        write_image(root / directory / f"{name}.png", seed)
        if layout in ("cvat voc", "voc"):
            write_file(root / f"Annotations/{name}.xml", make_voc_xml(objects[name]))
        elif layout == "cvat yolo":
            write_file(root / directory / f"{name}.txt", make_yolo_text(objects[name]))
        elif layout.endswith("ultralytics") and objects[name]:
            write_file(root / f"labels/train/{name}.txt", make_yolo_text(objects[name]))
    if layout == "cvat":
        box = '<box label="cat" xtl="3" ytl="5" xbr="40" ybr="31"/>'
        images = (f'<image name="{name}.png">{box * len(objects[name])}</image>' for name in names)
        write_file(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    elif layout.endswith("coco"):
        extra = {"attributes": {"occluded": False}} if layout == "cvat coco" else {}
        content = {
            "images": [{"id": name, "file_name": f"{name}.png"} for name in names],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [
                {"image_id": name, "category_id": 1, "bbox": OBJECT_BOX} | extra
                for name in names
                if objects[name]
            ],
            "info": {"contributor": "Label Studio" if layout == "label studio coco" else ""},
        }
        write_file(root / "result.json", json.dumps(content))
    elif layout == "label studio":
        results = (
            [make_label_studio_region("cat", *OBJECT_BOX)] * len(objects[name]) for name in names
        )
        tasks = [
            {"data": {"image": f"{name}.png"}, "annotations": [{"result": result}]}
            for name, result in zip(names, results, strict=True)
        ]
        write_file(root / "export.json", json.dumps(tasks))
    elif layout == "cvat voc":
        write_file(root / "labelmap.txt", "cat:1,2,3::\n")
        write_file(root / "ImageSets/Main/default.txt", "\n".join(names))
    elif layout == "ultralytics":
        write_file(root / "data.yaml", "train: images/train\nnames: [cat]")
    elif layout != "voc":
        write_file(root / "train.txt", "".join(f"data/{directory}/{name}.png\n" for name in names))
        if layout == "cvat yolo":
            write_file(root / "obj.names", "cat\n")
        else:
            write_file(root / "data.yaml", "path: .\ntrain: train.txt\nnames: [cat]")
    return root


def read_pattern(root, empty_images="auto"):
    annotations = open_dataset(root, empty_images=empty_images).read("all")
    return "".join("x" if annotation.labels else "." for annotation in annotations)


@pytest.mark.parametrize("layout", EXPORT_LAYOUTS)
def test_images_after_the_last_annotated_one_are_unlabelled(tmp_path, layout):
    pattern = "xxx.xxxxxx" + "." * 14
    dataset = open_dataset(write_task(tmp_path, layout, pattern))
    assert read_pattern(tmp_path) == pattern[:10]
    assert len(dataset.list_unlabelled("all")) == 14
    assert "not labelled yet: 14 images" in "\n".join(select_data(dataset).list_warnings())
    assert read_pattern(tmp_path, "background") == pattern


@pytest.mark.parametrize("layout", EXPORT_LAYOUTS)
def test_unlabelled_images_take_drafts_and_accepted_ones_are_backgrounds(tmp_path, layout):
    pattern = "x" * 8 + "." * 8
    images = sorted(write_task(tmp_path, layout, pattern).rglob("*.png"))
    detections = [(image, IMAGE_SIZE, Detections.of([], [], [])) for image in images]
    assert write_drafts(tmp_path, detections, ["cat"]) == images[8:]
    assert read_pattern(tmp_path) == pattern[:8]
    assert Drafts(tmp_path).accept() == 8
    assert read_pattern(tmp_path) == pattern


@pytest.mark.parametrize("layout", [*EXPORT_LAYOUTS, "coco"])
def test_mostly_empty_images_are_ambiguous(tmp_path, layout):
    pattern = "..x" * 6
    write_task(tmp_path, layout, pattern)
    with pytest.raises(AmbiguousLabelsError, match=r"12 images.*data\.empty_images=unlabelled"):
        select_data(open_dataset(tmp_path))
    assert not validate_dataset(open_dataset(tmp_path)).ok
    assert read_pattern(tmp_path, "background") == pattern
    assert read_pattern(tmp_path, "unlabelled") == "x" * 6


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [("cvat", "x" * 10 + "." * 6 + "x" * 10), ("coco", "x" * 12 + "." * 8)],
    ids=["skipped job", "long tail"],
)
def test_a_long_run_of_empty_images_is_ambiguous(tmp_path, layout, pattern):
    with pytest.raises(AmbiguousLabelsError):
        read_pattern(write_task(tmp_path, layout, pattern))


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        *((layout, "xx.x" * 4 + "x.") for layout in EXPORT_LAYOUTS),
        ("coco", "x" * 12 + "." * 4),
        *((layout, "xxxx" + "." * 12) for layout in ("voc", "ultralytics", "label studio")),
    ],
)
def test_backgrounds_are_unambiguous(tmp_path, layout, pattern):
    assert read_pattern(write_task(tmp_path, layout, pattern)) == pattern


def test_images_named_as_backgrounds_are_backgrounds(tmp_path):
    names = [f"{prefix}{index}" for prefix in ("cat", "negative_") for index in range(8)]
    pattern = "x" * 8 + "." * 8
    assert read_pattern(write_task(tmp_path, "cvat", pattern, names)) == pattern


def write_labels(root, labels_by_name):
    """Write VOC XML files, with modification times in the order given."""
    for index, (name, labels) in enumerate(labels_by_name.items()):
        path = write_file(
            root / f"{name}.xml", make_voc_xml([(label, OBJECT_BOX) for label in labels])
        )
        os.utime(path, (index, index))
    return open_dataset(root)


OLD_LABELS = {f"im{index:02}": [("cat", "dog")[index % 2]] for index in range(0, 90, 3)}


@pytest.mark.parametrize("labels", [["red fox"], ["red fox", "cat"]])
@pytest.mark.parametrize(
    "names",
    [
        ("im90", "im91", "im92", "im93"),
        ("a/1", "a/2", "a/3", "a/4"),
        ("im01", "im22", "im43", "im64"),
    ],
    ids=["last by name", "own directory", "labelled last"],
)
def test_a_class_added_in_new_images_is_ambiguous(tmp_path, names, labels):
    dataset = write_labels(tmp_path, OLD_LABELS | dict.fromkeys(names, labels))
    with pytest.raises(
        AmbiguousLabelsError, match="'red fox' is labelled in only 4 of 34"
    ) as error:
        select_data(dataset)
    assert str(error.value) in validate_dataset(dataset).render_text()
    override = shlex.split(str(error.value).partition("--set ")[2].partition(". Other")[0])
    confirmed = config.load_config("classic", override).data.complete_classes
    assert select_data(dataset, complete_classes=confirmed).classes == ["cat", "dog", "red fox"]
    assert select_data(dataset, classes=["cat", "dog"]).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "labels_by_name",
    [
        OLD_LABELS | {name: ["fox", "cat"] for name in ("im06", "im30", "im51", "im87")},
        {f"im{index:02}": [("cat", "dog", "fox")[index // 15]] for index in range(34)},
        {
            f"{label}_{index}": [label, *["cat", "dog"] * (index == 0)]
            for label in ("cat", "dog", "fox")
            for index in range(12)
        },
        OLD_LABELS | {f"fox/{index}": ["fox"] for index in range(4)},
    ],
    ids=["rare class", "sorted by class", "mostly sorted", "directory per class"],
)
def test_a_small_class_is_unambiguous(tmp_path, labels_by_name):
    assert select_data(write_labels(tmp_path, labels_by_name)).classes == ["cat", "dog", "fox"]


def test_draft_classes_are_neither_labels_nor_backgrounds(tmp_path):
    names = ("train/a", "train/b", "val/c", "val/d")
    source = write_labels(tmp_path, {name: ["cat", "fox"] for name in names}).source
    entries = [
        entry._replace(draft_classes=frozenset({"fox"})) if entry.path_stem[-1] in "bd" else entry
        for entry in source.entries
    ]
    dataset = Dataset(replace(source, entries=entries))
    assert [image.labels for image in dataset.read("train")] == [("cat", "fox"), ("cat",)]
    with pytest.raises(AmbiguousLabelsError, match="'fox' has only unchecked drafts in 1 labelled"):
        select_data(dataset)
    selection = select_data(dataset, drafts=True)
    assert [image.labels for image in selection.train_images] == [("cat", "fox")] * 2
    detections = Detections.of(["fox"] * 2, [0.9, 0.5], [(50, 5, 90, 50), OBJECT_BOX], ["d", "c"])
    assert evaluate(detections, selection.scored_images, ["fox"], "voc2010").classes["fox"].ap == 1
