"""Duplicates and video frames, in generated splits and in the dataset's own."""

import hashlib
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from esslocal.datasets import duplicates
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.holdout import is_held_out
from esslocal.datasets.selection import select_data, select_scored
from esslocal.formats.synthetic import paint
from tests.commands import parse_metrics, run_cli
from tests.formats.samples import make_voc_xml, write_file

OBJECT_BOX = (20, 20, 70, 70)


def make_scene(seed, size=(128, 96)):
    return Image.fromarray(paint(size, [], np.zeros((0, 4)), np.random.default_rng(seed)))


def write_image(path, image, objects=(("cat", OBJECT_BOX),), quality=92):
    write_file(path.with_suffix(".xml"), make_voc_xml(objects, ""))
    image.save(path.with_suffix(".jpg"), quality=quality)
    return path.with_suffix(".jpg")


def write_panning_clip(root, seed, names, label="cat"):
    """Write one frame per name from a camera that pans by 3 pixels a frame."""
    scene = make_scene(seed, (128 + 3 * len(names), 96))
    return [
        write_image(
            root / name, scene.crop((3 * index, 0, 3 * index + 128, 96)), [(label, OBJECT_BOX)]
        )
        for index, name in enumerate(names)
    ]


def draw_box(background, box):
    image = background.copy()
    image.paste("white", box)
    return image


def get_test_mask(root, paths):
    """Return whether each of `paths` is in the test split."""
    testing = {image.image for image in select_data(open_dataset(root)).test_images}
    return [path in testing for path in paths]


NAMING_SCHEMES = {
    "prefix": lambda clip, frame: f"cam{clip}_{frame}",
    "directory": lambda clip, frame: f"{clip}/{frame:04}",
    "one numbering": lambda clip, frame: f"{clip * 6 + frame}",
    "hash": lambda clip, frame: hashlib.sha256(bytes([clip, frame])).hexdigest()[:12],
}


@pytest.mark.parametrize("naming", NAMING_SCHEMES)
@pytest.mark.parametrize("clip_count", [3, 10])
def test_clips_stay_in_one_split(tmp_path, naming, clip_count):
    clips = [
        write_panning_clip(
            tmp_path, clip, [NAMING_SCHEMES[naming](clip, frame) for frame in range(6)]
        )
        for clip in range(clip_count)
    ]
    is_test = np.reshape(get_test_mask(tmp_path, np.ravel(clips)), (clip_count, 6))
    assert (is_test == is_test[:, :1]).all()
    assert 0.1 <= is_test.mean() <= 0.35
    assert len(set(select_data(open_dataset(tmp_path)).get_group_keys())) == (~is_test[:, 0]).sum()


@pytest.mark.parametrize("camera", ["panning", "fixed"])
def test_one_long_clip_gives_a_contiguous_run(tmp_path, camera):
    names = [f"img{index}" for index in range(40)]
    if camera == "panning":
        paths = write_panning_clip(tmp_path, 0, names)
    else:
        boxes = [(2 * index, 30, 2 * index + 20, 50) for index in range(40)]
        paths = [
            write_image(tmp_path / name, draw_box(make_scene(0), box), [("cat", box)])
            for name, box in zip(names, boxes, strict=True)
        ]
    runs = [len([*run]) for is_test, run in groupby(get_test_mask(tmp_path, paths)) if is_test]
    assert runs == [8]


def test_clips_that_each_hold_a_class_of_their_own_are_cut_into_runs(tmp_path):
    for seed, label in enumerate(["cat", "dog"]):
        write_panning_clip(tmp_path, seed, [f"{label}{index}" for index in range(15)], label)
    selection = select_data(open_dataset(tmp_path))
    assert selection.classes == ["cat", "dog"]
    assert len(selection.scored_images) in (3, 6, 9)


def test_a_clip_in_both_of_the_datasets_own_splits_is_reported(tmp_path):
    for seed in range(3):
        write_panning_clip(
            tmp_path, seed, [f"{('train', 'val')[index % 2]}/{seed}_{index}" for index in range(4)]
        )
    assert (
        "3 video clips are in both train and val"
        in select_data(open_dataset(tmp_path)).list_warnings()[0]
    )


@pytest.mark.parametrize("backdrop", ["own", "shared"])
def test_numbered_images_are_split_by_their_ids(tmp_path, backdrop):
    rng, paths = np.random.default_rng(0), []
    for index, (left, top) in enumerate(rng.integers(0, 70, (40, 2)).tolist()):
        box, scene = (left, top, left + 20, top + 20), make_scene(index * (backdrop == "own"))
        paths.append(write_image(tmp_path / f"{index:03}", draw_box(scene, box), [("cat", box)]))
    assert get_test_mask(tmp_path, paths) == [is_held_out(path.stem) for path in paths]


@pytest.mark.parametrize(
    "objects", [[("cat", (22, 20, 70, 70))], [("dog", (5, 5, 15, 15)), ("cat", OBJECT_BOX)], []]
)
def test_a_resaved_image_is_a_duplicate_whatever_its_labels(tmp_path, objects):
    write_image(tmp_path / "train/a", make_scene(0))
    write_image(tmp_path / "val/resaved", make_scene(0), objects, quality=70)
    write_image(tmp_path / "val/other", make_scene(1))
    scored, warnings = select_scored(open_dataset(tmp_path), "val")
    assert [image.id for image in scored] == ["other"]
    assert "duplicates of training images (not scored): 1 image and 1 label file" in warnings[0]
    assert [image.id for image in select_data(open_dataset(tmp_path)).scored_images] == ["other"]


def test_evaluate_results_excludes_duplicates(tmp_path):
    for name, seed in (("train/a", 0), ("val/copy", 0), ("val/other", 1)):
        write_image(tmp_path / "data" / name, make_scene(seed))
    rows = "image,class,score,left,top,right,bottom\ncopy,cat,0.9,20,20,70,70\n"
    results = write_file(tmp_path / "results.csv", rows)
    result = run_cli("evaluate", "--dataset", tmp_path / "data", "--results", results, "--json")
    assert parse_metrics(result)["mean"]["ap"] == 0


def test_a_small_object_that_moved_is_not_a_duplicate(tmp_path):
    scene = make_scene(0, (800, 600))
    for name, left in (("train/a", 100), ("val/b", 500)):
        box = (left, 300, left + 6, 306)
        write_image(tmp_path / name, draw_box(scene, box), [("cat", box)])
    assert len(select_data(open_dataset(tmp_path)).scored_images) == 1


@pytest.mark.parametrize("split", ["train", "val", "all"])
def test_results_are_scored_with_no_images(tmp_path, split):
    for name in ("train/a", "val/b"):
        write_file(tmp_path / f"{name}.xml", make_voc_xml([("cat", OBJECT_BOX)]))
    assert len(select_scored(open_dataset(tmp_path), split)[0]) == 1 + (split == "all")


def test_comparisons_grow_linearly_when_all_block_means_are_equal(tmp_path, monkeypatch):
    rng, counts, match_thumbnails = np.random.default_rng(0), [], duplicates._match_thumbnails
    for index in range(300):  # Every 8 x 8 block has the same mean.
        half = rng.integers(0, 256, (32, 16, 1), np.uint8)
        image = Image.fromarray(np.dstack([half, 255 - half]).reshape(32, 32))
        write_image(tmp_path / f"{index}", image, [("cat", (1, 1, 30, 30))])

    def count_comparisons(leaders, thumbnail):
        counts.append(len(leaders))
        return match_thumbnails(leaders, thumbnail)

    monkeypatch.setattr(duplicates, "_match_thumbnails", count_comparisons)
    assert select_data(open_dataset(tmp_path)).groups == {"duplicates": {}, "clips": []}
    assert 300 < sum(counts) <= 16 * 300
