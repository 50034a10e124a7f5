import os
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.formats.annotations.class_names import choose_classes, clip_annotation
from esslocal.utils.errors import InputError, log
from tests.formats.samples import (
    DATASET_LAYOUTS,
    IMAGE_SIZE,
    IMAGES_BY_SPLIT,
    OBJECTS_BY_IMAGE,
    make_voc_xml,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)

CAT_OBJECTS = [("cat", (1, 2, 30, 40))]


@pytest.mark.parametrize("layout", DATASET_LAYOUTS)
def test_every_layout_gives_the_same_annotations(tmp_path, layout):
    dataset = open_dataset(write_dataset(tmp_path, layout))
    annotations = dataset.read("all")
    assert list(summarize_annotations(annotations).items()) == list(OBJECTS_BY_IMAGE.items())
    assert all(image.image.name == f"{image.id}.png" for image in annotations)
    assert all(image.image.is_file() for image in annotations)
    assert all(
        image.size == IMAGE_SIZE for image in annotations if image.labels or "studio" not in layout
    )
    assert not any(image.difficult.any() for image in annotations)
    assert (dataset.splits, dataset.year, dataset.list_unlabelled("all")) == (
        ("train", "val"),
        None,
        [],
    )
    if not layout.startswith("flat"):
        assert {
            split: list(summarize_annotations(dataset.read(split))) for split in IMAGES_BY_SPLIT
        } == IMAGES_BY_SPLIT
        assert dataset.choose_splits(None, None) == ("train", "val")


def test_voc2006_has_the_known_counts(shared, tmp_path):
    with tarfile.open(shared / "voc2006/annotations.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = open_dataset(tmp_path)
    assert (dataset.year, dataset.choose_splits(None, None)) == (2006, ("trainval", "test"))
    test = dataset.read("test")
    counts = Counter(
        label
        for image in test
        for label, difficult in zip(image.labels, image.difficult, strict=True)
        if not difficult
    )
    assert len(test) == 2686
    assert [counts[label] for label in sorted(counts)] == [
        326, 233, 854, 429, 315, 423, 324, 274, 1153, 422,
    ]  # fmt: skip


def test_a_devkit_opens_its_one_year_and_rejects_two(tmp_path):
    write_dataset(tmp_path / "VOCdevkit/VOC2012", "voc")
    assert open_dataset(tmp_path).year == open_dataset(tmp_path / "VOCdevkit").year == 2012
    write_dataset(tmp_path / "VOCdevkit/VOC2007", "voc")
    with pytest.raises(InputError, match="several datasets"):
        open_dataset(tmp_path)


def test_the_year_can_come_from_the_annotations(tmp_path):
    write_file(
        tmp_path / "Annotations/a.xml", make_voc_xml(CAT_OBJECTS, "<folder>VOC2007</folder>")
    )
    dataset = open_dataset(tmp_path)
    assert (dataset.year, dataset.read("all")[0].image) == (2007, None)


@pytest.mark.parametrize("name", ["missing", "empty", "empty/notes.md"])
def test_a_path_that_is_no_dataset_is_reported(tmp_path, name):
    write_file(tmp_path / "empty/notes.md", "")
    with pytest.raises(InputError, match=name):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize("layout", ["flat xml", "flat yolo"])
def test_an_image_with_no_annotation_is_unlabelled_not_negative(tmp_path, layout):
    write_image(write_dataset(tmp_path, layout) / "später.JPG")
    write_file(tmp_path / "._001.xml", b"\0\5\26\7")
    dataset = open_dataset(tmp_path)
    assert summarize_annotations(dataset.read("all")) == OBJECTS_BY_IMAGE
    assert summarize_annotations(dataset.list_unlabelled("all")) == {"später": []}


def test_a_test_split_with_no_annotations_is_chosen_and_listed(tmp_path):
    write_image(write_dataset(tmp_path, "voc") / "JPEGImages/new.jpg")
    write_file(tmp_path / "ImageSets/Main/test.txt", "new\n")
    dataset = open_dataset(tmp_path)
    assert dataset.choose_splits(None, "test") == ("train", "test")
    assert (dataset.read("test"), list(summarize_annotations(dataset.list_unlabelled("test")))) == (
        [],
        ["new"],
    )


def test_the_annotation_stem_has_priority_over_the_filename_tag(tmp_path):
    for stem, filename in (("a", "b.png"), ("c", "C:\\photos\\d.png")):
        write_file(
            tmp_path / f"{stem}.xml", make_voc_xml(CAT_OBJECTS, f"<filename>{filename}</filename>")
        )
    for stem in "abd":
        write_image(tmp_path / f"{stem}.png")
    assert [image.image.name for image in open_dataset(tmp_path).read("all")] == ["a.png", "d.png"]


def test_different_images_with_one_stem_get_distinct_ids(tmp_path):
    for seed, split in enumerate(IMAGES_BY_SPLIT):
        write_image(tmp_path / split / "1.png", seed)
        write_file(tmp_path / split / "1.xml", make_voc_xml(CAT_OBJECTS))
    dataset = open_dataset(tmp_path)
    assert [image.id for image in dataset.read("all")] == ["train/1", "val/1"]
    assert dataset.choose_splits(None, None) == ("train", "val")


def test_filename_chooses_between_images_that_differ_only_in_suffix(tmp_path):
    write_file(tmp_path / "a.xml", make_voc_xml(CAT_OBJECTS, "<filename>a.png</filename>"))
    write_image(tmp_path / "a.jpg"), write_image(tmp_path / "a.png")
    assert [image.image.name for image in open_dataset(tmp_path).read("all")] == ["a.png"]


def test_the_format_that_labels_more_has_priority_and_a_conflict_is_an_error(tmp_path):
    write_file(write_dataset(tmp_path, "flat yolo") / "001.xml", make_voc_xml(CAT_OBJECTS))
    assert summarize_annotations(open_dataset(tmp_path).read("all")) == OBJECTS_BY_IMAGE
    for id in list(OBJECTS_BY_IMAGE)[1:]:
        write_file(tmp_path / f"{id}.xml", make_voc_xml(OBJECTS_BY_IMAGE[id]))
    with pytest.raises(InputError, match=r"differ on 001\.png.*:voc or .*:yolo"):
        open_dataset(tmp_path)
    assert (
        summarize_annotations(open_dataset(Path(f"{tmp_path}:voc")).read("all"))["001"]
        == CAT_OBJECTS
    )
    assert (
        summarize_annotations(open_dataset(Path(f"{tmp_path}:yolo")).read("all"))
        == OBJECTS_BY_IMAGE
    )
    write_file(tmp_path / "001.xml", make_voc_xml(OBJECTS_BY_IMAGE["001"]))
    assert summarize_annotations(open_dataset(tmp_path).read("all")) == OBJECTS_BY_IMAGE
    (tmp_path / "001.xml").unlink(), (tmp_path / "002.txt").unlink()
    with pytest.raises(InputError, match="each has images that the other lacks"):
        open_dataset(tmp_path)


def test_formats_that_label_different_images_are_merged(tmp_path):
    (write_dataset(tmp_path, "flat yolo") / "001.txt").unlink()
    write_file(tmp_path / "001.xml", make_voc_xml(OBJECTS_BY_IMAGE["001"]))
    assert summarize_annotations(open_dataset(tmp_path).read("all")) == OBJECTS_BY_IMAGE


def test_visualizations_in_the_dataset_and_link_cycles_change_no_id(tmp_path):
    write_image(write_dataset(tmp_path, "flat xml") / "drawn/001.png", 1)
    (tmp_path / "drawn/loop").symlink_to(tmp_path)
    annotations = open_dataset(tmp_path).read("all")
    assert (summarize_annotations(annotations), annotations[0].image) == (
        OBJECTS_BY_IMAGE,
        tmp_path / "001.png",
    )


def test_spellings_of_a_class_become_the_most_frequent(tmp_path):
    labels = ["cat", "Cat", " Cat ", "CAT", "caf\u00e9", "cafe\u0301"]
    write_file(tmp_path / "a.xml", make_voc_xml([(label, (1, 1, 9, 9)) for label in labels]))
    annotations = open_dataset(tmp_path).read("all")
    assert annotations[0].labels == ("Cat",) * 4 + ("café",) * 2
    assert choose_classes(annotations, None, 3) == (["Cat"], ["café"])
    assert choose_classes(annotations, ["CAT", "cat"], 3) == (["Cat"], [])
    for requested, message in ((["café"], "2 of the 3 needed"), (["emu"], "no class 'emu'")):
        with pytest.raises(InputError, match=message):
            choose_classes(annotations, requested, 3)


def test_only_boxes_with_area_in_the_image_are_usable(tmp_path):
    write_file(
        tmp_path / "a.xml", make_voc_xml([("cat", (-1, 5, 200, 20)), ("dog", (97, 0, 120, 9))])
    )
    annotations = open_dataset(tmp_path).read("all")
    assert summarize_annotations([clip_annotation(annotations[0], IMAGE_SIZE)]) == {
        "a": [("cat", (0, 5, 97, 20))]
    }
    assert choose_classes(annotations, None, 1) == (["cat"], ["dog"])


def test_an_unreadable_directory_is_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(os, "access", lambda path, _: not str(path).endswith("val"))
    monkeypatch.setattr(log, "warning", lambda message, *values: warnings.append(message % values))
    open_dataset(write_dataset(tmp_path, "xml by split"))
    assert warnings == [f"excluded, with no permission to read it: {tmp_path / 'val'}"]


@pytest.mark.parametrize(
    ("stated_size", "box", "expected"),
    [
        ((970, 610), (100, 200, 500, 400), (10, 20, 50, 40)),
        ((970, 610), (10, 20, 50, 40), (10, 20, 50, 40)),
        ((48, 30), (0, 0, 48, 30), (0, 0, 97, 61)),
        ((48, 30), (10, 20, 90, 40), (10, 20, 90, 40)),
        ((61, 97), (10, 20, 50, 40), (10, 20, 50, 40)),
    ],
)
def test_boxes_are_scaled_only_if_the_image_was_resized(tmp_path, stated_size, box, expected):
    size_xml = "<size><width>{}</width><height>{}</height></size>".format(*stated_size)
    write_file(
        write_image(tmp_path / "a.png").with_suffix(".xml"), make_voc_xml([("cat", box)], size_xml)
    )
    assert open_dataset(tmp_path).read("all")[0].boxes.tolist() == [pytest.approx(expected)]
