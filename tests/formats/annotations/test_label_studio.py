"""Label Studio's repeated tasks, and the controls that drafts use."""

import json

import pytest

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.formats.annotations.label_studio_writer import format_tasks
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.inference.drafts import write_drafts
from esslocal.utils.errors import InputError
from tests.formats.label_writers import write_labels
from tests.formats.samples import (
    IMAGE_SIZE,
    make_label_studio_region,
    summarize_annotations,
    write_file,
    write_image,
)

BOX = (3, 5, 40, 31)
RECTANGLE = {"x": 1, "y": 2, "width": 3, "height": 4}
POLYGON = {"points": [[1, 2], [3, 4], [5, 2]]}


@pytest.mark.parametrize("is_minimal", [False, True])
def test_the_latest_annotation_of_a_repeated_task_is_used(tmp_path, is_minimal):
    tasks = []
    for label, day in (("cat", 1), ("dog", 3), ("emu", 2)):
        region, fields = make_label_studio_region(label, *BOX), {"updated_at": f"2026-03-0{day}"}
        tasks.append(
            {"image": "a.png", "tag": [region | region["value"]]} | fields
            if is_minimal
            else {"data": {"image": "a.png"}, "annotations": [{"result": [region]} | fields]}
        )
    write_image(tmp_path / "a.png")
    tasks.append({"data": {"image": "a.png"}, "predictions": [{"result": []}]})
    dataset = open_dataset(write_file(tmp_path / "export.json", json.dumps(tasks)))
    assert summarize_annotations(dataset.read("all")) == {"a": [("dog", BOX)]}
    assert "annotated more than once" in dataset.source.warnings[0]


def test_a_csv_export_gets_json_drafts(tmp_path):
    write_labels(tmp_path, "label studio csv", {"a.png": [("cat", BOX)]})
    write_image(tmp_path / "a.png")
    result = write_image(tmp_path / "b.png", 1), IMAGE_SIZE, Detections.of(["cat"], [0.5], [BOX])
    write_drafts(tmp_path, [result], ["cat"])
    (task,) = json.loads((tmp_path / "labels.drafts.json").read_text())
    assert task["predictions"][0]["result"][0]["from_name"] == "tag"
    dataset = open_dataset(tmp_path)
    assert (len(dataset.read("all")), len(dataset.read("all", drafts=True))) == (1, 2)


def test_a_damaged_csv_cell_is_not_a_background(tmp_path):
    write_labels(tmp_path, "label studio csv", {"a.png": [("cat", BOX)], "b.png": []})
    path = tmp_path / "labels.csv"
    write_file(path, path.read_text().replace("[]", "see above"))
    with pytest.raises(InputError, match="line 3"):
        open_dataset(path)


@pytest.mark.parametrize("container", ["annotations", "predictions", None])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"box": RECTANGLE | {"rectanglelabels": ["dog"]}}, [("box", "rectanglelabels")]),
        ({"outline": POLYGON | {"polygonlabels": ["cat"]}}, [("outline", "polygonlabels")]),
        (
            {"kind": RECTANGLE | {"labels": ["cat"]}, "box": RECTANGLE},
            [("box", "rectangle"), ("kind", "labels")],
        ),
        (
            {
                "pets": RECTANGLE | {"rectanglelabels": ["Cat"], "x": 9},
                "cars": RECTANGLE | {"rectanglelabels": ["bus"]},
            },
            [("pets", "rectanglelabels")],
        ),
    ],
)
def test_drafts_use_the_controls_of_the_project(tmp_path, container, values, expected):
    results = [
        {"id": str(value.get("x")), "from_name": name, "to_name": "photo", "value": value}
        for name, value in values.items()
    ]
    task = {"photo": "b.png"} | {name: [value] for name, value in values.items()}
    if container:
        task = {"data": {"photo": "b.png"}, container: [{"result": results}]}
    path = write_file(tmp_path / "export.json", json.dumps([task]))
    record = ImageDetections("a.png", IMAGE_SIZE, Detections.of(["cat"], [0.5], [BOX]))
    write_file(path, format_tasks([record], path))

    (draft,) = json.loads(path.read_text())
    results = draft["predictions"][0]["result"]
    assert [(result["from_name"], result["type"]) for result in results] == expected
    assert {*draft["data"], *(result["to_name"] for result in results)} == {"photo"}
    write_image(tmp_path / "a.png")
    annotations = open_dataset(path).read("all", drafts=True)
    assert summarize_annotations(annotations) == {"a": [("cat", BOX)]}
