import json

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import (
    OBJECTS_BY_IMAGE,
    make_coco_dataset,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)


def write_modified_coco(root, section, **values):
    content = make_coco_dataset(list(OBJECTS_BY_IMAGE))
    content[section][0] |= values
    return write_file(
        write_dataset(root, "flat coco") / "result.json", "\ufeff" + json.dumps(content)
    )


def test_single_file_is_one_split_and_keeps_its_ids(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path, "coco") / "annotations/instances_val2017.json")
    assert dataset.read("val2017")[0].image == tmp_path / "val2017/002.png"
    assert dataset.get_category_ids("all") == {"cat": 3, "dog": 7}
    assert dataset.image_ids == {"002": 10, "my photo.v2": 11}


def test_crowd_is_difficult_and_numbers_may_be_quoted(tmp_path):
    write_modified_coco(
        tmp_path, "annotations", iscrowd=1.0, image_id="10", bbox=["3", 5.0, 37, 26]
    )
    annotations = open_dataset(tmp_path).read("all")
    assert (summarize_annotations(annotations), annotations[0].crowd.tolist()) == (
        OBJECTS_BY_IMAGE,
        [True, False],
    )
    assert annotations[0].difficult.tolist() == [True, False]


@pytest.mark.parametrize("name", ["/upload/7/001.png", "..\\images\\001.png", " 001.png "])
def test_stale_path_resolves_inside_the_dataset(tmp_path, name):
    write_modified_coco(tmp_path, "images", file_name=name)
    assert open_dataset(tmp_path).read("all")[0].image == tmp_path / "images/001.png"


def test_file_without_annotations_lists_unlabelled_images(tmp_path):
    write_file(
        tmp_path / "image_info_test.json",
        json.dumps({"images": make_coco_dataset(["001"])["images"]}),
    )
    assert [annotation.id for annotation in open_dataset(tmp_path).list_unlabelled("test")] == [
        "001"
    ]


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("images", {"file_name": "../x.png"}, "outside the dataset"),
        ("images", {"id": 11}, "listed twice"),
        ("categories", {"name": "cat\0"}, "control character"),
        ("annotations", {"category_id": 4}, r"annotations\[0\]"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\]\.bbox"),
    ],
)
def test_invalid_file_reports_its_name_and_the_cause(tmp_path, section, values, message):
    with pytest.raises(InputError, match=rf"result\.json.*{message}"):
        open_dataset(write_modified_coco(tmp_path, section, **values)).read("all")


def test_files_of_one_split_are_merged_unless_they_conflict(tmp_path):
    write_file(
        write_dataset(tmp_path, "flat coco") / "result.json",
        json.dumps(make_coco_dataset(["001", "002"])),
    )
    write_file(tmp_path / "more.json", json.dumps(make_coco_dataset(["002", "003", "my photo.v2"])))
    assert summarize_annotations(open_dataset(tmp_path).read("all")) == OBJECTS_BY_IMAGE
    write_file(
        tmp_path / "backup.json", json.dumps(make_coco_dataset(["001"]) | {"annotations": []})
    )
    with pytest.raises(InputError, match=r"conflicting files result\.json and backup\.json"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("values", "boxes"),
    [
        ({"bbox": []}, []),
        ({"bbox": None, "segmentation": {"counts": "0"}}, []),
        ({"bbox": [], "segmentation": [[3, 9, 20, 5], [40, 31]]}, [(3, 5, 40, 31)]),
        ({"bbox": [40, 50, 80, 20], "attributes": {"rotation": 90.0}}, [(70, 20, 90, 100)]),
    ],
)
def test_object_gives_its_bounding_box_or_is_reported(tmp_path, values, boxes):
    dataset = open_dataset(write_modified_coco(tmp_path, "annotations", **values))
    assert [box for _, box in summarize_annotations(dataset.read("all"))["001"][:-1]] == boxes
    assert ("001" in dataset.skipped_shapes) == (not boxes)


def test_images_that_differ_only_in_suffix_are_both_used(tmp_path):
    write_image(tmp_path / "images/002.jpg")
    dataset = open_dataset(write_modified_coco(tmp_path, "images", file_name="002.jpg"))
    objects_by_image = summarize_annotations(dataset.read("all"))
    assert (objects_by_image["images/002.jpg"], objects_by_image["images/002.png"]) == (
        OBJECTS_BY_IMAGE["001"],
        OBJECTS_BY_IMAGE["002"],
    )


def test_name_resolves_to_the_nearest_image_and_a_tie_is_rejected(tmp_path):
    write_image(write_dataset(tmp_path, "flat coco") / "drawn/001.png")
    assert open_dataset(tmp_path).read("all")[0].image == tmp_path / "images/001.png"
    (tmp_path / "images").rename(tmp_path / "taken")
    with pytest.raises(InputError, match=r"may be drawn/001\.png or taken/001\.png"):
        open_dataset(tmp_path)


def test_each_split_keeps_its_category_ids(tmp_path):
    path = write_dataset(tmp_path, "coco") / "annotations/instances_train2017.json"
    content = json.loads(path.read_text())
    for category in content["categories"]:
        category["id"] = 10 - category["id"]
    for annotation in content["annotations"]:
        annotation["category_id"] = 10 - annotation["category_id"]
    path.write_text(json.dumps(content))
    dataset = open_dataset(tmp_path)
    assert dataset.get_category_ids("train") == {"cat": 7, "dog": 3}
    assert dataset.get_category_ids("val") == {"cat": 3, "dog": 7}
