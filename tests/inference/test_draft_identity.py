"""Drafts keep their status through exports, concurrent commands, crashes and added classes."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lxml import etree
from PIL import Image

from esslocal.boxes import Detections
from esslocal.cli.prelabel import DRAFT_FORMATS
from esslocal.datasets.dataset import open_dataset
from esslocal.inference.drafts import Drafts, write_drafts
from esslocal.utils.errors import InputError
from tests.datasets.drafts.label_tool import get_suffix, load_files, save_file
from tests.formats.samples import (
    IMAGE_SIZE,
    OBJECTS_BY_IMAGE,
    make_coco_json,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)

CAT_OBJECT = ("cat", (1, 2, 30, 40))
DOG_OBJECT = ("dog", (50, 6, 90, 60))
EMU_OBJECT = ("emu", (20, 20, 60, 50))
LAYOUT_BY_FORMAT = {name: f"flat {name}" for name in DRAFT_FORMATS} | {
    "voc": "flat xml",
    "label-studio": "flat label studio",
}


def make_row(image, objects):
    labels, boxes = [label for label, _ in objects], [box for _, box in objects]
    return image, IMAGE_SIZE, Detections.of(labels, [0.5] * len(boxes), boxes)


def draft_images(root, objects_by_stem, classes=("cat", "dog"), **options):
    rows = [
        make_row(next(root.rglob(f"{stem}.png")), objects)
        for stem, objects in objects_by_stem.items()
    ]
    return [path.stem for path in write_drafts(root, rows, classes, **options)]


def create_dataset(root, format_name):
    """Write four labelled images and the unlabelled `x` and `y`. Returns their directory."""
    directory = next(write_dataset(root, LAYOUT_BY_FORMAT[format_name]).rglob("001.png")).parent
    write_image(directory / "x.png", 1), write_image(directory / "y.png", 2)
    return directory


def read_labels(root):
    """Return the objects that count as labels, by image stem."""
    dataset = open_dataset(root)
    entries = [entry for entry in dataset.source.entries if entry.labelled]
    return summarize_annotations(
        dataset.read_annotation(Path(entry.image).stem, entry) for entry in entries
    )


@pytest.mark.parametrize("format_name", ["coco", "cvat", "csv"])
def test_deleting_a_box_is_an_edit_but_an_outdated_export_is_not(tmp_path, format_name):
    create_dataset(tmp_path, format_name)
    export = tmp_path / f"default{get_suffix(format_name)}"
    draft_images(tmp_path, {"x": [], "y": [CAT_OBJECT]})
    draft_images(tmp_path, {"x": [CAT_OBJECT], "y": [DOG_OBJECT]})
    save_file(export, format_name, {"x": [], "y": [CAT_OBJECT]})
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE
    save_file(export, format_name, {"x": [], "y": [DOG_OBJECT]})
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE | {"x": []}
    assert draft_images(tmp_path, {"x": [CAT_OBJECT], "y": [CAT_OBJECT]}) == ["y"]
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE | {"x": []}


@pytest.mark.parametrize("format_name", ["voc", "yolo", "labelme"])
def test_restoring_an_earlier_draft_in_the_same_file_is_an_edit(tmp_path, format_name):
    create_dataset(tmp_path, format_name)
    for objects in ([], [CAT_OBJECT]):
        draft_images(tmp_path, {"x": objects})
    save_file(tmp_path / f"x{get_suffix(format_name)}", format_name, {"x": []})
    assert draft_images(tmp_path, {"x": [CAT_OBJECT]}) == []
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE | {"x": []}


def test_drafts_survive_conversion_reencoding_and_merging_of_directories(tmp_path):
    (merged := tmp_path / "merged").mkdir()
    for seed, stem in enumerate("xy"):
        draft_images(
            write_image(tmp_path / stem / f"{stem}.png", seed).parent, {stem: [CAT_OBJECT]}
        )
        for path in (tmp_path / stem).glob("[!.]*"):
            shutil.copy(path, merged)
    with Image.open(merged / "x.png") as image:
        image.convert("RGB").save(merged / "x.png")
    assert read_labels(merged) == {}
    save_file(merged / "export.json", "coco", {"x": [CAT_OBJECT], "y": [DOG_OBJECT]})
    assert read_labels(merged) == {"y": [DOG_OBJECT]}


def test_an_empty_draft_of_a_duplicate_image_leaves_the_background_labelled(tmp_path):
    shutil.copy(create_dataset(tmp_path, "yolo") / "003.png", tmp_path / "x.png")
    assert draft_images(tmp_path, {"x": []}) == ["x"]
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE


@pytest.mark.parametrize("format_name", ["voc", "coco"])
def test_accepting_during_a_run_is_kept_and_other_drafts_are_renewed(tmp_path, format_name):
    directory = create_dataset(tmp_path, format_name)
    draft_images(tmp_path, {"x": [CAT_OBJECT], "y": [CAT_OBJECT]})

    def generate_rows():
        yield make_row(directory / "x.png", [DOG_OBJECT])
        assert Drafts(tmp_path).accept([directory / "y.png"]) == 1
        yield make_row(directory / "y.png", [DOG_OBJECT])

    assert write_drafts(tmp_path, generate_rows(), ["cat", "dog"]) == [directory / "x.png"]
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE | {"y": [CAT_OBJECT]}


@pytest.mark.parametrize("format_name", ["voc", "coco"])
def test_concurrent_accepts_are_all_recorded(tmp_path, format_name):
    images = [write_image(tmp_path / f"{seed}.png", seed) for seed in range(6)]
    draft_images(tmp_path, {image.stem: [CAT_OBJECT] for image in images}, format=format_name)
    commands = [Drafts(tmp_path) for _ in images]
    with ThreadPoolExecutor(len(images)) as pool:
        assert sum(pool.map(Drafts.accept, commands, ([image] for image in images))) == 6
    assert len(read_labels(tmp_path)) == 6


@pytest.mark.parametrize(("name", "cause"), [("z.png", "is not an image"), ("y.png", "no draft")])
def test_accepting_a_wrong_path_fails_and_accepts_nothing(tmp_path, name, cause):
    create_dataset(tmp_path, "voc"), draft_images(tmp_path, {"x": [CAT_OBJECT]})
    with pytest.raises(InputError, match=cause):
        Drafts(tmp_path).accept([tmp_path / "x.png", tmp_path / name])
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE


@pytest.mark.parametrize("format_name", ["voc", "coco"])
def test_a_crash_while_renewing_leaves_a_draft(tmp_path, format_name, monkeypatch):
    def interrupt_write(path, content):
        raise KeyboardInterrupt

    create_dataset(tmp_path, format_name), draft_images(tmp_path, {"x": [CAT_OBJECT]})
    with monkeypatch.context() as patch:
        patch.setattr("esslocal.datasets.drafts.writer.write_bytes", interrupt_write)
        with pytest.raises(KeyboardInterrupt):
            draft_images(tmp_path, {"x": [CAT_OBJECT, DOG_OBJECT]})
    (manifest,) = tmp_path.glob("*.jsonl")
    write_file(manifest, manifest.read_bytes() + b'{"image":"y.p')
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE
    assert draft_images(tmp_path, {"x": [DOG_OBJECT]}) == ["x"]
    write_file(manifest, manifest.read_bytes() + b"<<<<<<< HEAD\n")
    with pytest.raises(InputError, match="manifest is damaged"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("format_name", DRAFT_FORMATS)
def test_legacy_manifests_migrate(tmp_path, format_name):
    stored = Path(__file__).parents[1] / "stored/format-2/drafts" / format_name
    root = shutil.copytree(stored, tmp_path / "old")
    expected = read_labels(root)
    Drafts(root).accept([])
    assert not list(root.rglob(".esslocal-drafts"))
    assert read_labels(root) == expected
    assert sum(entry.draft for entry in open_dataset(root).source.entries) == 2


@pytest.mark.parametrize("format_name", DRAFT_FORMATS)
def test_an_added_class_is_a_draft_beside_the_labels(tmp_path, format_name):
    create_dataset(tmp_path, format_name), draft_images(tmp_path, {"x": [CAT_OBJECT]})
    objects_by_stem = {"001": [EMU_OBJECT], "002": [], "x": [EMU_OBJECT]}
    assert Drafts(tmp_path).find_new_classes(["Cat", "emu"]) == ["emu"]
    assert draft_images(tmp_path, objects_by_stem, ["emu"]) == ["x"]
    assert sorted(draft_images(tmp_path, objects_by_stem, ["emu"], added_classes=["emu"])) == [
        "001",
        "002",
        "x",
    ]
    assert read_labels(tmp_path) == OBJECTS_BY_IMAGE
    entries = open_dataset(tmp_path).source.entries
    assert {Path(entry.image).stem for entry in entries if entry.draft_classes} == {"001", "002"}
    files = load_files(tmp_path, format_name).values()
    assert any(images.get("001") == [*OBJECTS_BY_IMAGE["001"], EMU_OBJECT] for images in files)
    assert any(images.get("x") == [CAT_OBJECT, EMU_OBJECT] for images in files)


def test_deleting_an_added_class_in_an_export_is_a_review(tmp_path):
    create_dataset(tmp_path, "csv")
    other_emu = ("emu", (0, 0, 9, 9))
    draft_images(
        tmp_path,
        {"001": [EMU_OBJECT, other_emu], "002": [EMU_OBJECT]},
        ["emu"],
        added_classes=["emu"],
    )
    expected = OBJECTS_BY_IMAGE | {"001": [EMU_OBJECT, *OBJECTS_BY_IMAGE["001"][::-1]]}
    save_file(
        tmp_path / "new.csv", "csv", {"001": expected["001"][::-1], "002": OBJECTS_BY_IMAGE["002"]}
    )
    assert read_labels(tmp_path) == expected
    assert not any(entry.draft_classes for entry in open_dataset(tmp_path).source.entries)


def test_renaming_a_file_keeps_the_deletion_of_an_added_class(tmp_path):
    (
        create_dataset(tmp_path, "csv"),
        draft_images(tmp_path, {"002": [EMU_OBJECT]}, ["emu"], added_classes=["emu"]),
    )
    path = save_file(tmp_path / "boxes.drafts.csv", "csv", {"002": OBJECTS_BY_IMAGE["002"]})
    path.rename(tmp_path / "checked.csv")
    assert not any(entry.draft_classes for entry in open_dataset(tmp_path).source.entries)


def test_an_added_class_keeps_the_other_fields_of_a_file(tmp_path):
    path = create_dataset(tmp_path, "voc") / "002.xml"
    write_file(path, path.read_text().replace("</name>", "</name><pose>Left</pose>"))
    draft_images(tmp_path, {"002": [EMU_OBJECT]}, ["emu"], added_classes=["emu"])
    assert etree.parse(path).findtext("object/pose") == "Left"
    write_file(path, path.read_text().replace("<xmax>24", "<xmax>25"))
    assert read_labels(tmp_path)["002"] == [("dog", (11, 13, 25, 50))]


def test_editing_the_original_does_not_hide_an_accepted_class(tmp_path):
    (
        create_dataset(tmp_path, "csv"),
        draft_images(tmp_path, {"002": [EMU_OBJECT]}, ["emu"], added_classes=["emu"]),
    )
    assert Drafts(tmp_path).accept() == 1
    assert read_labels(tmp_path)["002"] == [*OBJECTS_BY_IMAGE["002"], EMU_OBJECT]
    write_file(path := tmp_path / "boxes.csv", path.read_text().replace("11,13", "12,13"))
    with pytest.raises(InputError, match="differently"):
        open_dataset(tmp_path)


def test_the_cvat_file_repeats_all_shapes_and_has_no_frame_number(tmp_path):
    create_dataset(tmp_path, "cvat")
    original, drafts = tmp_path / "annotations.xml", tmp_path / "annotations.drafts.xml"
    polygon = (
        '<polygon label="cat" points="1,1;9,1;9,9"><attribute name="a">b</attribute></polygon>'
    )
    text = original.read_text().replace("</image>", f"{polygon}</image>", 1)
    write_file(
        original, text.replace("</annotations>", '<image id="4" name="x.png"/></annotations>')
    )
    command = Drafts(tmp_path, empty_images="unlabelled")
    command.write([make_row(tmp_path / "images/x.png", [CAT_OBJECT])], ["cat"], {})
    assert polygon in "".join(line.strip() for line in drafts.read_text().splitlines())
    images = etree.parse(drafts).findall("image")
    assert {"001.png", "002.png", "x.png"} <= {image.get("name") for image in images}
    assert all(int(image.get("id")) < 0 for image in images)

    write_file(
        original, drafts.read_text().replace('xtl="11"', 'xtl="12"')
    )  # Import, edit and export.
    labels = read_labels(tmp_path)
    assert (labels["002"], "x" in labels) == ([("dog", (12, 13, 24, 50))], False)


def test_files_for_cvat_repeat_the_labels_of_other_formats(tmp_path):
    (
        create_dataset(voc_root := tmp_path / "voc", "voc"),
        draft_images(voc_root, {"x": [CAT_OBJECT]}, format="cvat"),
    )
    assert load_files(voc_root, "cvat") == {
        "labels.drafts.xml": OBJECTS_BY_IMAGE | {"x": [CAT_OBJECT]}
    }
    assert read_labels(voc_root) == OBJECTS_BY_IMAGE

    create_dataset(coco_root := tmp_path / "coco", "coco")
    content = json.loads((coco_root / "result.json").read_text())
    content["annotations"][0]["attributes"] = {"occluded": True}
    (
        write_file(coco_root / "result.json", json.dumps(content)),
        draft_images(coco_root, {"x": [CAT_OBJECT]}),
    )
    assert load_files(coco_root, "coco")["result.drafts.json"] == OBJECTS_BY_IMAGE | {
        "x": [CAT_OBJECT]
    }
    assert '"occluded": true' in (coco_root / "result.drafts.json").read_text()


@pytest.mark.parametrize("named", ["new", "."])
def test_drafts_never_go_into_a_sibling_dataset(tmp_path, named):
    write_image(tmp_path / "labels/001.png", 3), write_image(tmp_path / "photos/001.png", 4)
    write_file(tmp_path / "photos/annotations.json", make_coco_json(["001"]))
    row = make_row(write_image(tmp_path / "new/x.png"), [CAT_OBJECT])
    assert write_drafts(tmp_path / named, [row], ["cat"]) == [row[0]]
    assert {path.name for path in (tmp_path / "photos").iterdir()} == {
        "001.png",
        "annotations.json",
    }
    assert [entry.draft for entry in open_dataset(tmp_path / "new").source.entries] == [True]


@pytest.mark.parametrize("format_name", ["csv", "voc"])
def test_a_copied_draft_does_not_take_the_record_of_a_renamed_duplicate(tmp_path, format_name):
    image = write_image(tmp_path / "x.png")
    os.utime(image, (1, 1))
    shutil.copy(image, tmp_path / "y.png")
    draft_images(tmp_path, {"x": [CAT_OBJECT], "y": [CAT_OBJECT]}, format=format_name)
    assert Drafts(tmp_path).accept([image]) == 1
    image.rename(tmp_path / "renamed.png")
    shutil.copy(tmp_path / "y.png", tmp_path / "copy.png")
    if format_name == "csv":
        objects_by_stem = {stem: [CAT_OBJECT] for stem in ("renamed", "y", "copy")}
        save_file(tmp_path / "labels.drafts.csv", "csv", objects_by_stem)
    else:
        (tmp_path / "x.xml").rename(tmp_path / "renamed.xml")
        shutil.copy(tmp_path / "y.xml", tmp_path / "copy.xml")
    assert read_labels(tmp_path) == {"renamed": [CAT_OBJECT]}
