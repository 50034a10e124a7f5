import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.holdout import is_held_out
from esslocal.formats.annotations.split_names import infer_directory_splits
from esslocal.utils.errors import InputError
from tests.formats.samples import make_voc_xml, summarize_annotations, write_file

SPLIT_LISTS = {"train": "a", "val": "b", "trainval": "a\nb", "test": "c", "cat_val": "b -1"}


def make_voc_dataset(root, lists, ids="abc"):
    for id in ids:
        write_file(root / f"Annotations/{id}.xml", make_voc_xml([]))
    for split, content in lists.items():
        write_file(root / f"ImageSets/Main/{split}.txt", content)
    return open_dataset(root)


@pytest.mark.parametrize(
    ("empty_split", "requested", "expected"),
    [
        ("", (None, None), ("trainval", "test")),
        ("test", (None, None), ("train", "val")),
        ("trainval", (None, None), ("train", "val")),
        ("", (None, "val"), ("train", "val")),
        ("", (None, "Valid"), ("train", "val")),
        ("", ("train", None), ("train", "val")),
        ("", ("val", None), ("val", "test")),
        ("trainval", (None, "test"), ("train", "test")),
        ("", ("train", "cat_val"), ("train", "cat_val")),
        ("", (None, "none"), ("all", None)),
        ("", ("train", "none"), ("train", None)),
    ],
)
def test_the_splits_are_chosen_together(tmp_path, empty_split, requested, expected):
    dataset = make_voc_dataset(
        tmp_path, SPLIT_LISTS | {empty_split: ""} if empty_split else SPLIT_LISTS
    )
    assert dataset.splits == ("test", "train", "trainval", "val")
    assert dataset.choose_splits(*requested) == expected


@pytest.mark.parametrize(
    ("requested", "message"),
    [(("trainval", "val"), "share ids .1, such as b"), (("train", "exam"), "no split 'exam'")],
)
def test_invalid_choices_are_rejected(tmp_path, requested, message):
    with pytest.raises(InputError, match=message):
        make_voc_dataset(tmp_path, SPLIT_LISTS).choose_splits(*requested)


def test_adding_files_moves_no_image_between_generated_splits(tmp_path):
    def read_split_ids(count):
        dataset = make_voc_dataset(tmp_path, {}, map(str, range(count)))
        return [
            set(summarize_annotations(dataset.read(split)))
            for split in dataset.choose_splits(None, None)
        ]

    (train, val), (more_train, more_val) = read_split_ids(50), read_split_ids(200)
    assert train < more_train
    assert val < more_val
    assert (len(more_train | more_val), len(more_val)) == (200, pytest.approx(40, abs=12))


def test_a_single_list_is_kept_and_is_divided_for_a_run(tmp_path):
    ids = list(map(str, range(30)))
    dataset = make_voc_dataset(tmp_path, {"train": "\n".join(ids)}, [*ids, "unlisted"])
    splits = dataset.choose_splits(None, None)
    assert splits == ("train-train", "train-val")
    assert sum(len(dataset.read(split)) for split in splits) == len(dataset.read("train")) == 30


def test_list_file_variants(tmp_path):
    content = "\ufeffa  1\r\n\r\nb\t-1\r\nshot 1\r\nshot 2 0\r\nJPEGImages/c.jpg\r\na\r\n"
    dataset = make_voc_dataset(
        tmp_path, {"val": content}, ["a", "b", "c", "shot", "shot 1", "shot 2"]
    )
    assert list(summarize_annotations(dataset.read("val"))) == ["a", "b", "c", "shot 1", "shot 2"]


@pytest.mark.parametrize("line", ["../a", "../../secret", "/a", "gone"])
def test_an_id_that_the_dataset_lacks_is_rejected(tmp_path, line):
    write_file(tmp_path / "secret.xml", make_voc_xml([]))
    with pytest.raises(InputError, match=r"val\.txt, line 2"):
        make_voc_dataset(tmp_path / "set", {"val": f"a\n{line}"}).read("val")


def test_a_class_directory_called_train_is_no_split(tmp_path):
    for name in ("train/1", "bus/2"):
        write_file(tmp_path / f"{name}.xml", make_voc_xml([]))
    dataset = open_dataset(tmp_path)
    assert (dataset.splits, len(dataset.read("all"))) == (("train", "val"), 2)


@pytest.mark.parametrize(
    "expected",
    [
        {"train2017": "train", "images/Val_set": "val", "obj_Test_data": "test", "eval": "val"},
        {"pets-train/images": "train", "pets-val/images": "val", "pets": None},
        {"train_station": None, "test_tubes": None, "crash-test/a": None, "contest": None},
        {"train/bus": "train", "val/train": "val"},
        {"test/train": "train", "test/val": "val"},
    ],
)
def test_which_directories_name_a_split(expected):
    assert infer_directory_splits(expected) == expected


def test_a_directory_can_be_named_as_a_split_or_added_to_one(tmp_path):
    for name in ("train/a", "val/b", "new/c"):
        write_file(tmp_path / f"{name}.xml", make_voc_xml([]))
    dataset = open_dataset(tmp_path)
    assert dataset.choose_splits("train+new", None) == ("train+new", "val")
    ids = [[image.id for image in dataset.read(split)] for split in ("train+new", "new/", "all")]
    assert ids == [["a", "c"], ["c"], ["a", "b", "c"]]


@pytest.mark.parametrize("is_test", [False, True])
def test_a_small_set_that_the_hash_assigns_to_one_split_is_still_divided(tmp_path, is_test):
    ids = [id for id in map(str, range(100)) if is_held_out(id) == is_test][:10]
    dataset = make_voc_dataset(tmp_path, {}, ids)
    assert [len(dataset.read(split)) for split in dataset.choose_splits(None, None)] == [8, 2]


def test_a_list_may_give_an_id_with_its_subdirectory(tmp_path):
    dataset = make_voc_dataset(
        tmp_path, {"train": "cam/a\nb/x", "val": "c/x"}, ["cam/a", "b/x", "c/x"]
    )
    assert list(summarize_annotations(dataset.read("train"))) == ["Annotations/b/x", "a"]
