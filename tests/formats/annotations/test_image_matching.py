"""Matching annotations to images by name, in every format."""

import json
import unicodedata
from urllib.parse import quote

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.validation import validate_dataset
from esslocal.utils.errors import InputError
from tests.formats.label_writers import LABEL_FORMATS, write_labels
from tests.formats.samples import write_file, write_image

CAT = [("cat", (3, 5, 40, 31))]
DOG = [("dog", (11, 13, 24, 50))]
LABEL_STUDIO_FORMATS = [
    "voc",
    "yolo",
    "coco",
    *(name for name in LABEL_FORMATS if "studio" in name),
]


def read_labels_by_image(root, *images):
    """Write `images`, and return the class names that the dataset gives to each labelled one."""
    for seed, image in enumerate(images):
        write_image(root / image, seed)
    return {
        annotation.image.relative_to(root).as_posix(): annotation.labels
        for annotation in open_dataset(root).read("all")
        if annotation.image
    }


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
@pytest.mark.parametrize(
    ("labelled", "images"),
    [
        (["cam1/a", "cam1/b"], ["cam1/b", "cam2/a"]),
        (["left/a", "left/b"], ["left/b", "right/a"]),
        (["left/a", "right/b"], ["right/b", "right/a"]),
        (["cam1/a", "other/b"], ["other/b", "cam2/a"]),
        (["left/a", "other/b"], ["other/b", "right/a"]),
        (["view_a/a", "other/b"], ["other/b", "view_b/a"]),
        (["north/cam/a", "north/cam/b"], ["north/cam/b", "south/cam/a"]),
    ],
)
def test_labels_of_a_missing_image_stay_out_of_a_sibling(tmp_path, format_name, labelled, images):
    write_labels(tmp_path, format_name, {f"{labelled[0]}.png": CAT, f"{labelled[1]}.png": DOG})
    paths = [f"images/{image}.png" for image in images]
    assert read_labels_by_image(tmp_path, *paths) == {paths[0]: ("dog",)}


@pytest.mark.parametrize("file", ["left/boxes.csv", "left.csv"])
def test_base_names_belong_to_the_directory_of_their_file(tmp_path, file):
    rows = "filename,class,xmin,ymin,xmax,ymax\na.png,cat,1,1,9,9\nb.png,dog,1,1,9,9\n"
    write_file(tmp_path / file, rows)
    assert read_labels_by_image(tmp_path, "left/b.png", "right/a.png") == {"left/b.png": ("dog",)}


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
def test_a_renamed_directory_keeps_its_labels(tmp_path, format_name):
    write_labels(tmp_path / "export", format_name, {"raw/a.png": CAT})
    labels = read_labels_by_image(tmp_path, "sorted/a.png", "export/preview.png")
    assert labels == {"sorted/a.png": ("cat",)}


@pytest.mark.parametrize("format_name", ["coco", "csv", "yolo"])
def test_a_match_in_another_directory_is_reported_or_excluded(tmp_path, format_name):
    write_labels(tmp_path, format_name, {"raw/a.png": CAT, "other/b.png": DOG})
    images = "images/other/b.png", "images/sorted/a.png"
    assert len(read_labels_by_image(tmp_path, *images)) == 2
    assert "raw/ are matched by file name" in validate_dataset(open_dataset(tmp_path)).render_text()
    (tmp_path / "images/raw").mkdir()
    assert read_labels_by_image(tmp_path, *images) == {images[0]: ("dog",)}


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_match_across_unicode_normal_forms(tmp_path, format_name, forms):
    listed, stored = (unicodedata.normalize(form, "été/pièce한.png") for form in forms)
    write_labels(tmp_path, format_name, {listed: CAT})
    assert [*read_labels_by_image(tmp_path, f"images/{stored}").values()] == [("cat",)]


def test_split_lists_match_across_unicode_normal_forms(tmp_path):
    stored = unicodedata.normalize("NFD", "pièce.png")
    write_labels(tmp_path, "yolo", {stored: CAT})
    write_file(tmp_path / "train.txt", "images/pièce.png\n")
    assert [*read_labels_by_image(tmp_path, f"images/{stored}").values()] == [("cat",)]


@pytest.mark.parametrize("format_name", LABEL_STUDIO_FORMATS)
@pytest.mark.parametrize(
    ("exported", "original"),
    [
        ("0badcafe-line_camera_1", "line camera (1)"),
        ("12345678__0badcafe-a", "a"),
        ("0badcafe-a", "12345678__0badcafe-a"),
        ("0badcafe-piece", unicodedata.normalize("NFD", "pièce")),
        (quote("pièce 1"), "pièce 1"),
        (f"0badcafe-{'x' * 70}_Ab3dEf9", "x" * 90),
    ],
)
def test_label_studio_names_match_the_originals(tmp_path, format_name, exported, original):
    write_labels(tmp_path, format_name, {f"{exported}.png": CAT})
    labels = read_labels_by_image(tmp_path, f"images/{original}.png", "images/other.png")
    assert labels == {f"images/{original}.png": ("cat",)}


@pytest.mark.parametrize(("listed", "stored"), [("20240131-a", "a"), ("0badcafe-a", "0ddba115-a")])
def test_dates_and_other_uploads_are_not_renamed_images(tmp_path, listed, stored):
    write_labels(tmp_path, "coco", {f"{listed}.png": CAT})
    assert read_labels_by_image(tmp_path, f"images/{stored}.png") == {}


@pytest.mark.parametrize("format_name", LABEL_STUDIO_FORMATS)
def test_two_uploads_of_one_name_must_agree(tmp_path, format_name):
    write_labels(tmp_path, format_name, {"0badcafe-a.png": CAT, "0ddba115-a.png": DOG})
    with pytest.raises(InputError, match=r"0badcafe-a.*0ddba115-a.*remove one"):
        read_labels_by_image(tmp_path, "images/a.png")


def test_label_studio_coco_uses_the_first_of_a_repeated_image(tmp_path):
    write_labels(tmp_path, "coco", {"1/0badcafe-a.png": CAT, "b.png": DOG})
    content = json.loads((path := tmp_path / "labels.json").read_text())
    content["images"][1]["file_name"] = "1/0badcafe-a.png"
    write_file(path, json.dumps(content | {"info": {"contributor": "Label Studio"}}))
    assert read_labels_by_image(tmp_path, "images/a.png") == {"images/a.png": ("cat",)}
    assert "annotated more than once" in open_dataset(tmp_path).source.warnings[0]


def test_images_moved_to_a_new_split_keep_their_labels(tmp_path):
    write_labels(tmp_path, "coco", {"train/a.png": CAT})
    (tmp_path / "labels.json").rename(tmp_path / "val.json")
    assert read_labels_by_image(tmp_path, "val/a.png", "train/b.png") == {"val/a.png": ("cat",)}


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_an_archive_must_be_extracted(tmp_path, name):
    for path in (write_file(tmp_path / name, b"PK"), tmp_path):
        with pytest.raises(InputError, match=f"{name}.*extract it"):
            open_dataset(path)


def test_a_data_yaml_may_refer_to_another_drive(tmp_path, monkeypatch):
    def reject_other_drive(path, start):
        raise ValueError(f"path {path} is on another mount than start {start}")

    write_image(tmp_path / "other/images/a.png")
    write_file(tmp_path / "other/labels/a.txt", "0 .5 .5 .2 .2")
    path = write_file(tmp_path / "set/data.yaml", f"names: [cat]\ntrain: {tmp_path}/other/images")
    monkeypatch.setattr("os.path.relpath", reject_other_drive)
    (annotation,) = open_dataset(path).read("train")
    assert (annotation.image, annotation.labels) == (tmp_path / "other/images/a.png", ("cat",))
