import json
import shutil
from pathlib import Path

import pytest

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.selection import select_data
from esslocal.inference.drafts import Drafts, write_drafts
from esslocal.utils import files
from tests.formats.samples import (
    DATASET_LAYOUTS,
    IMAGE_SIZE,
    OBJECTS_BY_IMAGE,
    make_voc_xml,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)

MODEL_DETECTIONS = Detections.of(["DOG", "cat"], [0.9, 0.8], [[1.2, 2, 30, 40], [50, 6, 99, 60]])
DRAFTED_OBJECTS = [("dog", (1, 2, 30, 40)), ("cat", (50, 6, 97, 60))]
NO_DETECTIONS = MODEL_DETECTIONS.select(slice(0))


def draft_images(directory, detections=MODEL_DETECTIONS, format_name=None):
    images = sorted(directory.rglob("*.png"))
    results = [
        (path, IMAGE_SIZE, NO_DETECTIONS if path.stem == "empty" else detections) for path in images
    ]
    return [path.stem for path in write_drafts(directory, results, ["DOG", "cat"], format_name)]


def read_file_contents(root):
    return {path: path.read_bytes() for path in root.rglob("[!.]*.*") if path.suffix != ".jsonl"}


def create_dataset(root, layout):
    image_directory = next(write_dataset(root, layout).rglob("001.png")).parent
    write_image(image_directory / "new.png", 1), write_image(image_directory / "empty.png", 2)
    return image_directory


def read_drafts(root):
    dataset = open_dataset(root)
    entries = [entry for entry in dataset.source.entries if entry.draft]
    return summarize_annotations(
        dataset.read_annotation(Path(entry.image).stem, entry) for entry in entries
    )


@pytest.mark.parametrize("layout", DATASET_LAYOUTS)
def test_drafts_join_any_layout_and_leave_its_labels_alone(tmp_path, layout):
    image_directory = create_dataset(tmp_path, layout)
    before = read_file_contents(tmp_path)
    assert draft_images(tmp_path) == ["empty", "new"]
    after = read_file_contents(tmp_path)
    assert before.items() <= after.items()
    example = Path(
        DATASET_LAYOUTS[layout][1].format(id="x", split="train", Split="Train", valid="train")
    )
    if "pascal" not in DATASET_LAYOUTS[layout][2].__name__:
        locations = {(path.parent, path.suffix) for path in after.keys() - before.keys()}
        assert locations == {(tmp_path / example.parent, example.suffix.lower())}
    assert read_drafts(tmp_path) == {"new": DRAFTED_OBJECTS, "empty": []}

    selection = select_data(open_dataset(tmp_path), test="none")
    assert summarize_annotations(selection.train_images) == OBJECTS_BY_IMAGE
    assert any("nobody has checked: 2 images" in note for note in selection.list_warnings())

    assert draft_images(image_directory, MODEL_DETECTIONS.select(slice(1))) == ["empty", "new"], (
        "from inside the dataset too"
    )
    assert read_file_contents(tmp_path).keys() == after.keys()
    assert read_drafts(tmp_path) == {"new": DRAFTED_OBJECTS[:1], "empty": []}


@pytest.mark.parametrize("layout", [name for name in DATASET_LAYOUTS if name.startswith("flat")])
def test_an_accepted_draft_stays_a_label(tmp_path, layout):
    image_directory, _ = create_dataset(tmp_path, layout), draft_images(tmp_path)
    assert len(open_dataset(tmp_path).read("all", drafts=True)) == 6
    if "studio" in layout:  # There a person submits the task, and exports again.
        tasks = json.loads((tmp_path / "export.drafts.json").read_text())
        assert tasks[1]["predictions"][0]["result"][0]["from_name"] == "tag"
        submitted_task = {"data": tasks[1]["data"], "annotations": tasks[1]["predictions"]}
        write_file(tmp_path / "second.json", json.dumps([submitted_task]))
    else:
        assert Drafts(tmp_path).accept([image_directory / "new.png"]) == 1
    assert "new" not in draft_images(tmp_path, NO_DETECTIONS)
    assert summarize_annotations(open_dataset(tmp_path).read("all")) == OBJECTS_BY_IMAGE | {
        "new": DRAFTED_OBJECTS
    }
    assert read_drafts(tmp_path) == {"empty": []}


@pytest.mark.parametrize(
    ("layout", "file", "old", "new"),
    [
        ("flat xml", "new.xml", "<ymax>40", "<ymax>41"),
        ("flat labelme", "new.json", "40\n", "41\n"),
        ("flat coco", "result.drafts.json", "29, 38]", "29, 39]"),
        ("flat cvat", "annotations.drafts.xml", 'ybr="40"', 'ybr="41"'),
        ("flat csv", "boxes.drafts.csv", ",40\n", ",41\n"),
    ],
)
def test_a_correction_makes_a_label_but_new_line_ends_do_not(tmp_path, layout, file, old, new):
    create_dataset(tmp_path, layout), draft_images(tmp_path)
    text = (tmp_path / file).read_text()
    write_file(tmp_path / file, text.replace("\n", "\r\n"))
    assert len(read_drafts(tmp_path)) == 2
    write_file(tmp_path / file, text.replace(old, new))
    assert draft_images(tmp_path) == ["empty"]
    assert summarize_annotations(open_dataset(tmp_path).read("all"))["new"][0] == (
        "dog",
        (1, 2, 30, 41),
    )
    assert read_drafts(tmp_path) == {"empty": []}


def test_a_moved_draft_stays_a_draft_but_an_empty_label_with_its_stem_does_not(tmp_path):
    (
        write_image(write_dataset(tmp_path, "flat yolo") / "batch/new.png"),
        write_image(tmp_path / "batch/003.png"),
    )
    write_drafts(
        tmp_path / "batch", [(tmp_path / "batch/003.png", IMAGE_SIZE, NO_DETECTIONS)], ["cat"]
    )
    write_drafts(
        tmp_path / "batch",
        [(tmp_path / "batch/new.png", IMAGE_SIZE, MODEL_DETECTIONS)],
        ["cat", "DOG"],
    )
    for path in (tmp_path / "batch").glob("new.*"):
        shutil.move(path, tmp_path)
    assert [*summarize_annotations(open_dataset(tmp_path).read("all")).values()].count([]) == 1
    assert read_drafts(tmp_path) == {"new": DRAFTED_OBJECTS, "003": []}


def test_another_format_replaces_the_drafts_and_a_directory_without_labels_gets_voc(tmp_path):
    write_image(tmp_path / "new.png")
    for format_name, name in (
        (None, "new.xml"),
        ("coco", "labels.drafts.json"),
        ("labelme", "new.json"),
    ):
        draft_images(tmp_path, format_name=format_name)
        assert {path.name for path in read_file_contents(tmp_path)} == {"new.png", name}
        assert len(read_drafts(tmp_path)["new"]) == 2


def test_labels_that_are_not_read_or_that_appear_meanwhile_are_safe(tmp_path):
    write_image(tmp_path / "a.png"), write_file(tmp_path / "a.txt", "0 .5 .5 .1 .1")

    def generate_results():
        write_file(tmp_path / "b.xml", make_voc_xml([]))
        yield from ((tmp_path / name, IMAGE_SIZE, MODEL_DETECTIONS) for name in ("a.png", "b.png"))

    write_image(tmp_path / "b.png")
    assert write_drafts(tmp_path, generate_results(), ["DOG", "cat"]) == []
    assert (tmp_path / "b.xml").read_text() == make_voc_xml([])


def test_an_interrupted_write_leaves_no_partial_file_and_no_false_label(tmp_path, monkeypatch):
    def interrupt_write(path, content):
        files.make_temporary_path(path).write_bytes(content[:9])
        raise KeyboardInterrupt

    create_dataset(tmp_path, "flat xml")
    before = read_file_contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("esslocal.datasets.drafts.writer.write_bytes", interrupt_write)
        draft_images(tmp_path)
    assert read_file_contents(tmp_path) == before
    assert draft_images(tmp_path) == ["empty", "new"]
    assert not list(tmp_path.glob("*.partial"))
