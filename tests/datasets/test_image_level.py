"""Image-level labels: class directories, CSV files and VOC's per-class lists."""

import shutil

import numpy as np
import pytest
from PIL import Image

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.root_discovery import find_enclosing_dataset
from esslocal.datasets.selection import select_data
from esslocal.datasets.validation import validate_dataset
from esslocal.formats.annotations.voc import format_xml
from esslocal.utils.errors import InputError
from esslocal.utils.files import write_bytes
from tests.commands import run_cli


def write_images(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(root / name)


def write_boxes(path, *labels):
    objects = Detections.of(labels, [1] * len(labels), [(1, 1, 9, 9)] * len(labels))
    write_bytes(path, format_xml(path, (16, 16), objects))


def read_labels(path, split="all"):
    return {image.id: image.image_labels for image in open_dataset(path).read(split)}


@pytest.mark.parametrize(
    ("cat_path", "dog_path", "splits"),
    [
        ("{}/cat", "{}/dog", True),
        ("cat/{}", "dog/{}", True),
        ("pets/seg_{0}/seg_{0}/cat", "pets/seg_{0}/seg_{0}/dog", True),
        ("images/cat", "images/dog", False),
        ("cat/siamese", "dog/images", False),
    ],
)
def test_class_directories_are_found_at_any_depth(tmp_path, cat_path, dog_path, splits):
    paths = [path.format(split) for split in ("train", "val") for path in (cat_path, dog_path)]
    write_images(tmp_path, "preview.png", *map("{}/{}.png".format, paths, "abcd", strict=True))
    assert read_labels(tmp_path) == {"a": ("cat",), "b": ("dog",), "c": ("cat",), "d": ("dog",)}
    assert not splits or [*read_labels(tmp_path, "val")] == ["c", "d"]


def test_special_directory_names(tmp_path):
    write_images(tmp_path, "train/a.png", "bus/b.png", "Background/c.png", "unlabeled/d.png")
    assert read_labels(tmp_path) == {"a": ("train",), "b": ("bus",), "c": ()}


def test_a_lone_directory_is_a_class_only_if_another_split_has_it(tmp_path):
    write_images(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/cat/c.png", "test/x/d.png")
    assert read_labels(tmp_path) == {"a": ("cat",), "b": ("dog",), "c": ("cat",)}


def test_copies_in_two_class_directories_are_one_image(tmp_path):
    write_images(tmp_path, "cat/a.png", "cat/b.png", "dog/b.png")
    shutil.copy(tmp_path / "cat/a.png", tmp_path / "dog/a.png")
    assert read_labels(tmp_path) == {"a": ("cat", "dog"), "cat/b": ("cat",), "dog/b": ("dog",)}


@pytest.mark.parametrize(
    "names", [("train/a.png", "val/b.png"), ("images/a.png", "masks/a.png"), ("cat/a.png",)]
)
def test_other_directories_are_not_classes(tmp_path, names):
    write_images(tmp_path, *names)
    with pytest.raises(InputError, match="found no annotations"):
        open_dataset(tmp_path)


def test_label_files_with_no_class_list_are_not_class_directories(tmp_path):
    write_images(tmp_path, "north/a.png", "south/b.png")
    for name in ("north/a.txt", "south/b.txt"):
        (tmp_path / name).write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError):
        open_dataset(tmp_path)
    assert read_labels(tmp_path.with_name(f"{tmp_path.name}:class-directories"))["a"] == ("north",)


def test_drafting_treats_class_directories_as_unlabelled(tmp_path):
    write_images(tmp_path, "cat/a.png", "dog/b.png")
    assert not find_enclosing_dataset(tmp_path).entries


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\na.png,cat\nb.png,cat\nb.png,dog\nc.png,dog\nd.png,\n",
        "Pets\n\nid;Labels\na;cat\nb;cat, dog\nc;dog\nd;none\n",
        'image,class\nimg/a.png,cat\nb.png,"dog,cat"\nc.png,Dog\nd.png,NA\n',
        "image_name\ttags\na\tcat\nb\tcat dog\nc\tdog\nd\t\n",
        "file,labels\na.png,['cat']\nb.png,\"['cat', 'dog']\"\nc.png,['dog']\nd.png,[]\n",
        "a.png,cat\nb.png,cat|dog\nc.png,dog\nd.png,\n",
        ",filename, cat, dog\n0,a.png,1,0\n1,b.png,1,1\n2,c.png,0,1\n3,d.png,0,0\n",
        "path,cat,dog\na.png,1,-1\nb.png,1,1\nc.png,-1,1\nd.png,-1,-1\n",
        "path,label1,label2\na.png,cat,\nb.png,dog,cat\nc.png,dog\nd.png,,\n",
        "ImageID,LabelName,Confidence\na,cat,1\nb,cat,1\nb,dog,1\nc,dog,1\nd,cat,0\n",
    ],
)
def test_csv_layouts_give_the_same_labels(tmp_path, text):
    write_images(tmp_path, *(f"img/{name}.png" for name in "abcd"))
    (tmp_path / "labels.csv").write_text(text)
    (tmp_path / "sample_submission.csv").write_text("id,label\na,dog\nb,dog\n")
    expected = {"a": ("cat",), "b": ("cat", "dog"), "c": ("dog",), "d": ()}
    assert read_labels(tmp_path) == read_labels(tmp_path / "labels.csv") == expected


@pytest.mark.parametrize("names", [("red fox", "grey fox"), ("tench, Tinca", "hot dog")])
def test_a_class_name_may_have_spaces_and_commas(tmp_path, names):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text('filename,label\na.png,"{}"\nb.png,{}\n'.format(*names))
    assert read_labels(tmp_path) == {"a": names[:1], "b": names[1:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,tags\na,haze forest\nb,clear forest\n", "line 2.*one class or several"),
        ("image,cat,dog\na,1,0\nb,-1,1\n", "line 2 has 0 and line 3 has -1"),
        ("image,cat,dog\na,1,0\nb,#N/A,1\nc,0,1\n", "line 3.*write 'cat' as 1 or 0"),
        ("image,label\na,cat\n,dog\n", "line 3.*give it an image"),
        ('image,label,bbox\na,cat,"[1,1,9,9]"\n', "found no annotations"),
        ("image,label,score\na,cat,0.9\nb,dog,0.4\n", "found no annotations"),
    ],
)
def test_ambiguous_csv_is_rejected(tmp_path, text, message):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_a_csv_split_with_no_labels_is_unlabelled(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text("image,label,split\na,cat,train\nb,dog,valid\nc,,test\n")
    assert read_labels(tmp_path, "val") == {"b": ("dog",)}
    assert read_labels(tmp_path, "test") == {}


@pytest.fixture
def class_lists(tmp_path):
    write_images(tmp_path, *(f"JPEGImages/{name}.png" for name in "abcd"))
    lists = {
        "cat_train": "a  1\nb  0\n",
        "train_train": "a -1\nb  1\n",
        "cat_val": "c 1\nd -1\n",
        "train_val": "c -1\nd -1\n",
    }
    for name, text in lists.items():
        write_bytes(tmp_path / f"ImageSets/Main/{name}.txt", text.encode())
    return tmp_path


def test_class_lists_define_labels_and_splits(class_lists):
    first, second = open_dataset(class_lists).read("train")
    assert (first.image_labels, second.image_labels) == (("cat",), ("train",))
    assert second.difficult_image_labels == ("cat",)
    assert read_labels(class_lists, "val") == {"c": ("cat",), "d": ()}
    lines = [line.split() for line in run_cli("check", class_lists).stdout.splitlines()]
    assert ["cat", "2", "1"] in lines
    assert ["(with", "image-level", "labels", "only)", "2", "2"] in lines


def test_class_lists_train_and_test_boxes_score(class_lists):
    write_boxes(class_lists / "Annotations/c.xml", "cat")
    selection = select_data(open_dataset(class_lists, uses_boxes=False))
    assert selection.classes == ["cat", "train"]
    assert [image.labels for image in selection.scored_images] == [("cat",), ()]
    assert selection.has_test_boxes
    assert not open_dataset(class_lists).has_training_boxes()


def test_class_lists_have_precedence_over_training_boxes(class_lists):
    for name in "abcd":
        write_boxes(class_lists / f"Annotations/{name}.xml", "emu")
    (class_lists / "ImageSets/Main/train.txt").write_text("a\nb\n")
    images = open_dataset(class_lists, uses_boxes=False).read_image_labels("train")
    assert [image.image_labels for image in images] == [("cat",), ("train",)]
    assert [image.labels for image in open_dataset(class_lists).read("train")] == [("emu",)] * 2


def test_class_directories_train_and_test_boxes_score(tmp_path):
    write_images(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/c.png")
    write_boxes(tmp_path / "val/c.xml", "cat")
    selection = select_data(open_dataset(tmp_path, uses_boxes=False))
    assert (selection.classes, selection.test_split) == (["cat", "dog"], "val")
    assert selection.has_test_boxes
    assert not validate_dataset(open_dataset(tmp_path)).problems


def test_metadata_and_batch_directories_beside_boxes_are_not_labels(tmp_path):
    write_images(tmp_path, "cat/a.png", "new/b.png")
    write_boxes(tmp_path / "cat/a.xml", "cat")
    (tmp_path / "metadata.csv").write_text("filename,category\na.png,indoor\nb.png,outdoor\n")
    images = open_dataset(tmp_path, uses_boxes=False).read_image_labels("all")
    assert [(image.id, image.image_labels) for image in images] == [("a", ("cat",))]


def test_a_family_that_needs_boxes_rejects_image_level_labels(tmp_path):
    write_images(tmp_path, "cat/a.png", "dog/b.png")
    with pytest.raises(InputError, match="--config weak"):
        select_data(open_dataset(tmp_path, uses_boxes=True), test="none")


def test_a_small_object_distinguishes_images_with_no_boxes(tmp_path):
    noise = np.random.default_rng(0).integers(0, 200, (8, 8, 3), np.uint8)
    scene = Image.fromarray(noise).resize((512, 512), Image.Resampling.BICUBIC)
    for name in ("good", "defect"):
        (tmp_path / name).mkdir()
    scene.save(tmp_path / "good/a.png")
    scene.resize((400, 400)).save(tmp_path / "good/b.jpg", quality=60)
    scene.paste("white", (100, 100, 105, 105))
    scene.save(tmp_path / "defect/c.png")
    selection = select_data(open_dataset(tmp_path, uses_boxes=False), test="none")
    assert selection.groups["duplicates"] == {"a": "a", "b": "a"}
