import shutil

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import (
    OBJECTS_BY_IMAGE,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)


def read_objects(root, labels):
    write_file(write_dataset(root, "flat yolo") / "001.txt", labels)
    return summarize_annotations(open_dataset(root).read("all"))["001"]


@pytest.mark.parametrize(
    "labels",
    ["\ufeff1.0\t0.5 .5 1 1e0\r\n\r\n", "1 0.5 0.5 1 1 37.2", "1 0 0 1 0.2 0.4 1"],
    ids=["as typed", "with a score", "polygon"],
)
def test_line_variants(tmp_path, labels):
    assert read_objects(tmp_path, labels) == [("dog", (0, 0, 97, 61))]


@pytest.mark.parametrize(
    "line", ["2 .5 .5 .1 .1", "0 40 30 10 10", "0 .5 .5 .1", "cat .5 .5 .1 .1", "0 0,5 0,5 0,1 0,1"]
)
def test_invalid_line_reports_its_number(tmp_path, line):
    with pytest.raises(InputError, match=r"001\.txt, line 2"):
        read_objects(tmp_path, f"0 .5 .5 .1 .1\n{line}")


def test_objects_of_an_unreadable_image_are_kept(tmp_path):
    write_file(write_dataset(tmp_path, "flat yolo") / "001.png", "")
    assert open_dataset(tmp_path).read("all")[0].labels == ("cat", "dog")


def test_external_yaml_finds_its_data_and_keeps_names_as_strings(tmp_path):
    write_dataset(tmp_path / "pets", "yolo")
    settings = "path: pets\ntrain: images/train\nval: images/val\nnames: [no, 007]\ntest:"
    dataset = open_dataset(write_file(tmp_path / "pets.yaml", settings))
    assert dataset.get_category_ids("all") == {"no": 0, "007": 1}
    assert (dataset.splits, dataset.read("train")[0].labels) == (("train", "val"), ("no", "007"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("names: cat", "list of classes"),
        ("names: [cat", "not YAML"),
        ("names: [cat, dog]\ntrain: images/train\nval: images/gone", "images/gone"),
    ],
)
def test_invalid_yaml_reports_the_file_and_the_cause(tmp_path, settings, message):
    write_file(write_dataset(tmp_path, "yolo") / "data.yaml", settings)
    with pytest.raises(InputError, match=rf"data\.yaml.*{message}"):
        open_dataset(tmp_path)


def test_blank_line_in_the_class_list_is_rejected(tmp_path):
    write_file(write_dataset(tmp_path, "flat yolo") / "classes.txt", "cat\n\ndog\n")
    with pytest.raises(InputError, match=r"classes\.txt, line 2"):
        open_dataset(tmp_path)


def test_label_file_named_test_is_not_a_split_list(tmp_path):
    write_image(write_dataset(tmp_path, "flat yolo") / "test.jpg")
    write_file(tmp_path / "test.txt", "0 .5 .5 1 1")
    assert summarize_annotations(open_dataset(tmp_path).read("all"))["test"] == [
        ("cat", (0, 0, 97, 61))
    ]


@pytest.mark.parametrize("key", ["validation", "valid"])
def test_yaml_aliases_of_val(tmp_path, key):
    settings = f"train: images/train\n{key}: images/val\nnames: [cat, dog]"
    write_file(write_dataset(tmp_path, "yolo") / "data.yaml", settings)
    assert open_dataset(tmp_path).choose_splits(None, None) == ("train", "val")


@pytest.mark.parametrize("val_path", ["../other/images/val", "{}/other/images/val", "val.txt"])
def test_existing_path_takes_precedence_over_a_similar_one(tmp_path, val_path):
    root, other_root = (
        write_dataset(tmp_path / "mine", "yolo"),
        write_dataset(tmp_path / "other", "yolo"),
    )
    write_file(other_root / "labels/val/002.txt", "0 .5 .5 1 1")
    write_file(
        root / "val.txt", f"../other/images/val/002.png\n{other_root}/images/val/my photo.v2.png"
    )
    write_file(
        root / "data.yaml",
        f"train: images/train\nval: {val_path.format(tmp_path)}\nnames: [cat, dog]",
    )
    annotations = open_dataset(root).read("val")
    assert [annotation.image.resolve().parent for annotation in annotations] == [
        other_root / "images/val"
    ] * 2
    assert annotations[0].labels == ("cat",)


@pytest.mark.parametrize(
    ("layout", "file", "labelled"),
    [
        ("ultralytics", "labels/train/003.txt", ["001", "003"]),
        ("darknet", "obj/003.txt", ["001", "003"]),
        ("yolo", "labels/train/003.txt", ["001"]),
    ],
)
def test_listed_image_without_a_label_file_is_a_background(tmp_path, layout, file, labelled):
    (write_dataset(tmp_path, layout) / file).unlink()
    assert summarize_annotations(open_dataset(tmp_path).read("train")) == {
        image_id: OBJECTS_BY_IMAGE[image_id] for image_id in labelled
    }


def test_listed_split_without_labels_is_unlabelled(tmp_path):
    shutil.rmtree(write_dataset(tmp_path, "ultralytics") / "labels/val")
    dataset = open_dataset(tmp_path)
    assert (dataset.read("val"), len(dataset.list_unlabelled("val"))) == ([], 2)


def test_missing_val_is_held_out_from_train(tmp_path):
    shutil.rmtree(write_dataset(tmp_path, "roboflow yolo") / "valid")
    dataset = open_dataset(tmp_path)
    assert dataset.choose_splits(None, None) == ("train-train", "train-val")
    assert "valid/images" in dataset.source.warnings[0]


def test_each_directory_uses_its_own_class_list(tmp_path):
    for directory, names in (("a", "cat\ndog"), ("b", "dog\ncat")):
        write_file(tmp_path / directory / "classes.txt", names)
        write_image(
            write_file(tmp_path / directory / f"{directory}.txt", "0 .5 .5 1 1").with_suffix(".png")
        )
    assert [annotation.labels for annotation in open_dataset(tmp_path).read("all")] == [
        ("cat",),
        ("dog",),
    ]
    write_image(write_file(tmp_path / "c/c.txt", "0 .5 .5 1 1").with_suffix(".png"))
    with pytest.raises(InputError, match="no class list of their own"):
        open_dataset(tmp_path)
