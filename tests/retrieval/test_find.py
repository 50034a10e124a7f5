"""`esslocal find` as a user calls it. All but the last test replace the backbone with colours."""

import csv
import json
import logging
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

import esslocal
from esslocal.box_ops import box_iou
from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.formats.annotations.voc import format_xml
from esslocal.pipeline import shards
from esslocal.retrieval import collection
from esslocal.retrieval.patch_features import PatchExtractor, compute_grid_shape
from esslocal.retrieval.quantization import quantize_features
from tests.commands import BACKBONE_PATH, run_cli
from tests.retrieval.colours import ColourExtractor

IMAGE_SIZE = 160, 120
CLASS_COLOURS = {"red": (220, 30, 30), "orange": (230, 130, 30), "blue": (30, 30, 220)}


@pytest.fixture
def ground_truth(tmp_path, monkeypatch):
    """The boxes of each colour in each of `photos/`, whose last two are empty."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(collection, "PatchExtractor", ColourExtractor)
    monkeypatch.setattr(ColourExtractor, "indexed_count", 0)
    Path("photos").mkdir()
    rng, boxes = np.random.default_rng(0), {}
    for number in range(6):
        rgb = rng.integers(100, 140, (*IMAGE_SIZE[::-1], 3), np.uint8)
        labels = ["red", "red", "orange", "blue"] * (number < 4)
        corners = np.array([(8, 8), (90, 70), (90, 8), (8, 70)]) + rng.integers(0, 12, (4, 2))
        gt_boxes = np.hstack([corners, corners + rng.integers(26, 36, (4, 2))])[: len(labels)]
        for label, (left, top, right, bottom) in zip(labels, gt_boxes, strict=True):
            rgb[top:bottom, left:right] = CLASS_COLOURS[label]
        Image.fromarray(rgb).save(name := f"photos/{number}.png")
        boxes[name] = Detections.of(labels, np.ones(len(gt_boxes)), gt_boxes)
    return boxes


def format_example(ground_truth, row=0):
    return "photos/0.png", ",".join(f"{edge:g}" for edge in ground_truth["photos/0.png"].boxes[row])


def run_find(ground_truth, *options, status=0, directory="photos"):
    like = "--like", *format_example(ground_truth)
    return run_cli(
        "find", directory, *like, "--cache", "cache", "--jobs", 1, *options, status=status
    )


def run_find_classes(ground_truth, arguments, *options, status=0):
    """Run `find` with a `--like` per row index in `arguments`, and a `--name` per word."""
    example_options = []
    for word in arguments.split():
        example_options += (
            ["--like", *format_example(ground_truth, int(word))]
            if word.isdigit()
            else ["--name", word]
        )
    return run_cli(
        "find", "photos", *example_options, "--cache", "cache", "--jobs", 1, *options, status=status
    )


def parse_rows(result):
    return json.loads(result.stdout)


def match_objects(detections, ground_truth):
    """Return the (image, row, label) of the object that each box fits well."""
    matches = []
    for hit in detections:
        annotation = ground_truth[hit["image"]]
        ious = box_iou(np.array([hit["box"]]), annotation.boxes)[0]
        assert ious.max() > 0.6
        matches.append((hit["image"], ious.argmax(), annotation.labels[ious.argmax()]))
    assert len(set(matches)) == len(matches)
    return matches


def test_one_box_finds_all_of_its_class_best_first(ground_truth):
    detections = parse_rows(run_find(ground_truth, "--top", 8, "--format", "json", "--name", "Red"))
    assert [label for *_, label in match_objects(detections, ground_truth)] == ["red"] * 8
    assert {hit["class"] for hit in detections} == {"Red"}
    assert [hit["score"] for hit in detections] == sorted(
        (item["score"] for item in detections), reverse=True
    )
    assert (
        parse_rows(run_find(ground_truth, "--top", 30, "--format", "json", "--name", "Red"))[:8]
        == detections
    )
    assert (
        len(
            parse_rows(
                run_find(ground_truth, "--min-score", detections[2]["score"], "--format", "json")
            )
        )
        == 3
    )

    example = np.asarray(Image.open("photos/0.png")), ground_truth["photos/0.png"].boxes[0], "Red"
    hits = esslocal.find("photos", [example], top=8, cache="cache", jobs=1)
    assert [[item.image, item.label, item.score, [*item.box]] for item in hits] == [
        [*item.values()] for item in detections
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "0 Red 3 Blue 1 Red",
        "0 1 Red 3 Blue",
        "Red 0 1 Blue 3",
        "0 3 1 Red Blue Red",
    ],
)
def test_each_name_is_the_class_of_its_examples(ground_truth, arguments):
    result = run_find_classes(ground_truth, arguments, "--top", 4, "--format", "json")
    detections = parse_rows(result)
    assert sorted(item["class"] for item in detections) == ["Blue"] * 4 + ["Red"] * 4
    gt_labels = [label for *_, label in match_objects(detections, ground_truth)]
    assert gt_labels == [item["class"].lower() for item in detections]


@pytest.mark.parametrize("arguments", ["0 red 3 blue 1", "red 0 3 blue", "0 1 3 red blue"])
def test_ambiguous_names_are_rejected(ground_truth, arguments):
    assert "cannot tell which" in run_find_classes(ground_truth, arguments, status=2).stderr


def test_a_single_name_applies_to_every_example(ground_truth):
    detections = parse_rows(run_find_classes(ground_truth, "0 red 1", "--format", "json"))
    assert {item["class"] for item in detections} == {"red"}


def test_python_finds_several_classes_and_merges_spellings(ground_truth):
    boxes = ground_truth["photos/0.png"].boxes
    labels = {0: "red", 1: " RED", 3: "blue"}
    like = [("photos/0.png", boxes[row], label) for row, label in labels.items()]
    detections = esslocal.find("photos", like, top=4, cache="cache", jobs=1)
    expected = parse_rows(
        run_find_classes(ground_truth, "0 1 red 3 blue", "--top", 4, "--format", "json")
    )
    assert [(item.label, [*item.box]) for item in detections] == [
        (item["class"], item["box"]) for item in expected
    ]
    with pytest.raises(esslocal.InputError, match="non-empty string; got 3"):
        esslocal.find("photos", [("photos/0.png", boxes[0], 3)], cache="cache")


def test_sheet_replaces_only_an_unmodified_sheet(ground_truth):
    Image.new("RGB", (9, 9), "green").save(photograph := Path("holiday.jpg"))
    original_bytes = photograph.read_bytes()
    assert "--force" in run_find(ground_truth, "--sheet", photograph, status=1).stderr
    assert (photograph.read_bytes(), ColourExtractor.indexed_count) == (original_bytes, 0)
    run_find(ground_truth, "--sheet", photograph, "--force", "--top", 1)
    first_size = Image.open(photograph).size
    run_find(ground_truth, "--sheet", photograph, "--top", 2)
    assert Image.open(photograph).size > first_size
    photograph.write_bytes(original_bytes)
    assert "--force" in run_find(ground_truth, "--sheet", photograph, status=1).stderr


def test_unlike_lowers_what_is_like_it(ground_truth):
    def get_orange_score(*options):
        detections = parse_rows(run_find(ground_truth, "--format", "json", *options))
        orange = (item for item in detections if item["box"][0] > 80 and item["box"][1] < 30)
        return max((item["score"] for item in orange), default=0) / detections[0]["score"]

    assert get_orange_score("--unlike", *format_example(ground_truth, 2)) < get_orange_score() / 2


def test_a_cut_out_example_keeps_its_size_in_pixels(ground_truth):
    left, top, right, bottom = ground_truth["photos/0.png"].boxes[0].astype(int)
    crop = np.asarray(Image.open("photos/0.png"))[top:bottom, left:right]
    hits = esslocal.find("photos", [(crop, (0, 0, *crop.shape[1::-1]))], top=8, cache="cache")
    detections = [{"image": item.image, "box": item.box} for item in hits]
    assert [label for *_, label in match_objects(detections, ground_truth)] == ["red"] * 8


def test_a_labelled_dataset_gives_each_of_its_classes(ground_truth):
    Path("labelled").mkdir()
    image = Path(shutil.copy("photos/0.png", "labelled"))
    image.with_suffix(".xml").write_bytes(
        format_xml(image, IMAGE_SIZE, ground_truth["photos/0.png"])
    )
    command = "find", "photos", "--examples", "labelled", "--cache", "cache", "--format", "json"
    detections = parse_rows(run_cli(*command, "--top", 4))
    assert [label for *_, label in match_objects(detections, ground_truth)] == [
        item["class"] for item in detections
    ]
    assert len(detections) == 12
    assert {item["class"] for item in parse_rows(run_cli(*command, "--classes", "BLUE"))} == {
        "blue"
    }
    assert "no class 'green'" in run_cli(*command, "--classes", "green", status=1).stderr


def test_the_sheet_shows_an_example_that_was_labelled_against_its_exif_tag(ground_truth):
    tiles = []
    for orientation in 1, 6:
        Path(directory := f"labelled{orientation}").mkdir()
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        Image.open("photos/0.png").save(image := Path(directory, "0.jpg"), exif=exif)
        image.with_suffix(".xml").write_bytes(
            format_xml(image, IMAGE_SIZE, ground_truth["photos/0.png"])
        )
        run_cli("find", "photos", "--examples", directory, "--cache", "cache", "--sheet", "s.png")
        tiles.append(np.asarray(Image.open("s.png"))[:200, :980])
    assert np.array_equal(*tiles)


def test_only_new_images_are_indexed_and_prune_spares_a_collection_that_exists(ground_truth):
    first = run_find(ground_truth).stdout
    assert (run_find(ground_truth).stdout, ColourExtractor.indexed_count) == (first, 6)
    Path("photos/5.png").rename("photos/moved.png")
    Image.new("RGB", (50, 900), "grey").save("photos/new.jpg")
    run_find(ground_truth)
    assert "deleted 0 files" in run_cli("prune", "cache").stdout
    run_find(ground_truth)
    assert ColourExtractor.indexed_count == 7
    shutil.rmtree("photos")
    assert "deleted 2 files" in run_cli("prune", "cache").stdout


def test_an_index_of_version_1_is_rebuilt(ground_truth, monkeypatch):
    """Version 1 holds features of wrongly normalized pixels."""
    with monkeypatch.context() as patch:
        patch.setattr("esslocal.retrieval.index._INDEX_VERSION", 1)
        run_find(ground_truth)
    run_find(ground_truth)
    assert ColourExtractor.indexed_count == 2 * 6


def test_indexing_resumes_after_an_interruption(ground_truth, monkeypatch):
    for number in range(14):
        Image.new("L", (9, 9), number).save(f"photos/grey{number}.png")
    extract_image = ColourExtractor.extract_image
    with monkeypatch.context() as patch:
        patch.setattr(
            ColourExtractor,
            "extract_image",
            lambda *arguments: (
                extract_image(*arguments) if ColourExtractor.indexed_count < 18 else 1 / 0
            ),
        )
        with pytest.raises(ZeroDivisionError):
            run_find(ground_truth)
    run_find(ground_truth)
    assert ColourExtractor.indexed_count == 18 + 4


def test_shards_past_the_limit_on_open_files_give_the_same(ground_truth, monkeypatch):
    expected = run_find(ground_truth).stdout
    monkeypatch.setattr(shards, "os", SimpleNamespace(sysconf=lambda _: 0, SEEK_END=os.SEEK_END))
    assert run_find(ground_truth).stdout == expected


@pytest.mark.parametrize("size", [(500, 375), (1, 1), (9000, 6000), (3, 40000), (40000, 3)])
def test_an_image_takes_under_200_kilobytes(size):
    quantized = quantize_features(np.zeros((*compute_grid_shape(size), 384), np.float32))
    assert 0 < sum(item.nbytes for item in quantized.values()) < 199_000


def test_formats_and_visualizations(ground_truth):
    detections = parse_rows(
        run_find(
            ground_truth, "--top", 8, "--format", "json", "--draw", "drawn", "--sheet", "s.png"
        )
    )
    assert {item.name for item in Path("drawn").iterdir()} == {f"{n}.jpg" for n in range(4)}
    assert Image.open("s.png").size == (7 * 246 + 6, 2 * 206 + 6)
    table = csv.DictReader(
        run_find(ground_truth, "--top", 8, "--draw", "drawn").stdout.splitlines()
    )
    assert [float(item["left"]) for item in table] == [item["box"][0] for item in detections]
    assert Path("drawn/contact-sheet.jpg").is_file()
    assert len(parse_rows(run_find(ground_truth, "--top", 8, "--format", "coco"))) == 8
    assert (
        len(parse_rows(run_find(ground_truth, "--top", 8, "--format", "coco-dataset"))["images"])
        == 4
    )
    assert run_find(ground_truth, "--top", 8, "--format", "counts").stdout.count("object,2") == 4
    for format_name in "voc", "yolo", "labelme":
        run_find(ground_truth, "--top", 8, "--format", format_name, "-o", format_name)
        assert sorted(item.stem for item in Path(format_name).glob("?.*")) == [*"0123"]


def test_drafts_leave_labels_alone_and_count_once_accepted(ground_truth):
    annotation = format_xml(Path("photos/0.png"), IMAGE_SIZE, ground_truth["photos/0.png"])
    Path("photos/0.xml").write_bytes(annotation)
    messages = run_find(ground_truth, "--top", 8, "--name", "red", "--drafts").stderr
    assert "drafts for 3 images" in messages
    assert Path("photos/0.xml").read_bytes() == annotation
    assert len(open_dataset(Path("photos")).read("all")) == 1
    run_cli("prelabel", "photos", "--accept")
    assert [item.labels for item in open_dataset(Path("photos")).read("all")][1:] == [
        ("red",) * 2
    ] * 3


def read_sorted_labels(drafts):
    annotations = open_dataset(Path("photos")).read("all", drafts=drafts)
    return [sorted(annotation.labels) for annotation in annotations]


@pytest.mark.parametrize("format_name", ["voc", "yolo", "labelme", "coco", "cvat", "csv"])
def test_a_second_search_keeps_the_drafts_of_the_first_class(ground_truth, format_name):
    run_find_classes(ground_truth, "0 red", "--top", 8, "--drafts-format", format_name)
    run_find_classes(ground_truth, "3 blue", "--top", 4, "--drafts")
    assert read_sorted_labels(drafts=True) == [["blue", "red", "red"]] * 4
    assert not any(item.labelled for item in open_dataset(Path("photos")).source.entries)


def test_a_new_class_is_drafted_in_labelled_images(ground_truth):
    run_find_classes(ground_truth, "0 red", "--top", 8, "--drafts")
    run_cli("prelabel", "photos", "--accept")
    red_boxes = open_dataset(Path("photos")).read("all")[0].boxes.tolist()
    unnamed_result = run_find_classes(ground_truth, "3", "--top", 4, "--drafts")
    assert "left the labels of 4 images" in unnamed_result.stderr
    run_find_classes(ground_truth, "3 blue", "--top", 4, "--drafts")
    assert not any("blue" in labels for labels in read_sorted_labels(drafts=False))
    run_cli("prelabel", "photos", "--accept")
    assert read_sorted_labels(drafts=False) == [["blue", "red", "red"]] * 4
    assert open_dataset(Path("photos")).read("all")[0].boxes.tolist()[:2] == red_boxes


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--like", "photos/1.png", "150,10,190,40"], 1, "outside the image, which is 160 × 120"),
        (["--like", "photos/1.png", "-9,10,19,40"], 1, "outside the image"),
        (["--unlike", "photos/1.png", "50,60,20,20"], 1, "1.png: the box 50,60,20,20 is empty"),
        (["--like", "photos/1.png", "nan,1,2,3"], 1, "is empty"),
        (["--like", "photos/1.png", "0.1,0.1,0.4,0.5"], 1, "smaller than a pixel"),
        (["--like", "photos/1.png", "1,2,3"], 2, "is not a box"),
        (["--like", "absent.png", "1,2,3,4"], 1, "absent.png: cannot be read"),
        (["--sheet", "photos/3.png"], 2, "would overwrite an input"),
        (["-o", "photos/3.png", "--force"], 2, "would overwrite an input"),
        (["-o", "out.png", "--sheet", "out.png"], 2, "are both out.png"),
        (["--add-class", "green"], 1, "no class 'green'"),
        (["--name", " "], 2, "must not be empty"),
        (["photos/1.png", "--drafts"], 2, "needs one directory"),
        (["--classes", "red"], 2, "chooses among --examples"),
    ],
)
def test_invalid_options_are_reported_before_any_indexing(ground_truth, options, status, message):
    assert message in run_find(ground_truth, *options, status=status).stderr
    assert ColourExtractor.indexed_count == 0


def test_empty_and_unreadable_collections(ground_truth):
    Path("other").mkdir()
    assert "other: holds no images" in run_find(ground_truth, directory="other", status=1).stderr
    Path("other/bad.jpg").write_bytes(b"")
    assert "no image that can be read" in run_find(ground_truth, directory="other", status=1).stderr
    Image.new("RGB", (64, 48), "grey").save("other/blank.png")
    result = run_find(ground_truth, "photos", "--format", "json", directory="other", status=1)
    assert "skipped other/bad.jpg" in result.stderr
    assert len(parse_rows(result)) >= 8
    assert "give an example" in run_cli("find", "photos", status=2).stderr
    with pytest.raises(esslocal.InputError, match="list of"):
        esslocal.find("photos", ("photos/0.png", (1, 2, 3, 4)), cache="cache")


def test_zoom_finds_objects_smaller_than_a_patch(ground_truth, caplog, monkeypatch):
    rgb, corners = np.full((900, 1200, 3), 120, np.uint8), [(100, 200), (594, 444), (1000, 700)]
    for x, y in corners:
        rgb[y : y + 18, x : x + 18] = CLASS_COLOURS["red"]
    Image.fromarray(rgb).save("large.png")
    like = [("large.png", (100, 200, 118, 218))]
    monkeypatch.setattr(logging.getLogger("esslocal"), "handlers", [caplog.handler])
    esslocal.find("large.png", like, cache="cache")
    assert "try a zoom of 3" in caplog.text
    detections = esslocal.find("large.png", like, top=3, cache="cache", zoom=3)
    expected = np.hstack([corners, np.add(corners, 18)])
    assert box_iou(expected, detections.boxes).max(1).min() > 0.5


def test_with_a_transformer(ground_truth, monkeypatch):
    pytest.importorskip("safetensors.torch")
    monkeypatch.setattr(collection, "PatchExtractor", PatchExtractor)
    detections = parse_rows(
        run_find(ground_truth, "--backbone", BACKBONE_PATH, "--top", 3, "--format", "json")
    )
    assert [label for *_, label in match_objects(detections, ground_truth)] == ["red"] * 3
