import json
import shutil

import numpy as np
import pytest
from PIL import Image

from esslocal.datasets import holdout
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.selection import select_data
from esslocal.utils.errors import InputError
from tests.formats.samples import (
    CLASS_NAMES,
    IMAGE_SIZE,
    make_voc_xml,
    make_yolo_text,
    write_dataset,
    write_file,
    write_image,
)

CAT_OBJECTS = [("cat", (10, 10, 50, 40))]


def make_image(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(IMAGE_SIZE, Image.Resampling.BICUBIC)


def save_image(path, seed, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed).save(path, **options)
    return path


def write_random_dataset(root, rng):
    """Write a random layout with stray files and duplicates; return each image's seed by path."""
    layout = rng.choice(["xml", "yolo", "ultralytics", "coco", "mixed"])
    options = [[""], ["train", "val"], ["train", "valid", "new"], ["train", "test_tubes"]]
    directories = ["train", "val", "new"] if layout == "ultralytics" else options[rng.integers(4)]
    seed_by_path, coco_rows = {}, {directory: [] for directory in directories}
    for number in range(24):
        directory = directories[number % len(directories)]
        seed = number if number < 14 else int(rng.integers(14))
        kind = "original" if number < 14 else rng.choice(["bytes", "re-encoded"])
        name = f"{number // 2 if len(directories) == 2 else number}"
        if seed % 4 == 0:  # Roboflow's versions of one image have different pixels.
            name, kind = f"p{seed}_jpg.rf.{rng.bytes(16).hex()}", "augmented"
        suffix = "jpg" if kind == "re-encoded" else "png"
        image = root / directory / f"{name}.{suffix}"
        save_image(image, 100 + number if kind == "augmented" else seed, quality=95)
        seed_by_path[image.relative_to(root).as_posix()] = seed
        objects = [(CLASS_NAMES[seed % 2], (seed, 5, 40 + seed, 50))]
        if layout == "coco":
            coco_rows[directory].append((image.name, *objects[0]))
        elif layout == "xml" or (layout == "mixed" and number % 3):
            write_file(image.with_suffix(".xml"), make_voc_xml(objects))
        else:
            write_file(image.with_suffix(".txt"), make_yolo_text(objects))
        if layout in ("yolo", "ultralytics") and rng.random() < 0.1:
            write_file(image.with_suffix(".xml"), make_voc_xml(CAT_OBJECTS))
    for directory, rows in coco_rows.items() if layout == "coco" else ():
        content = {
            "images": [{"id": index, "file_name": row[0]} for index, row in enumerate(rows)],
            "categories": [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)],
            "annotations": [
                {
                    "image_id": index,
                    "category_id": CLASS_NAMES.index(label),
                    "bbox": [box[0], 5, 40, 45],
                }
                for index, (_, label, box) in enumerate(rows)
            ],
        }
        write_file(root / directory / "labels.json", json.dumps(content))
    if layout == "ultralytics":
        write_file(root / "data.yaml", f"train: train\nval: val\nnames: {CLASS_NAMES}")
    elif layout in ("yolo", "mixed"):
        write_file(root / "classes.txt", "\n".join(CLASS_NAMES))
        if layout == "yolo":
            write_file(root / rng.choice(directories) / "orphan.txt", make_yolo_text(CAT_OBJECTS))
    for seed, name in enumerate(["loose.png", "drawn/1.jpg", "phone/a.avif", "1.bmp"], 200):
        if rng.random() < 0.5:
            image = save_image(root / rng.choice(directories) / name, seed)
            seed_by_path[image.relative_to(root).as_posix()] = seed
    return seed_by_path


@pytest.mark.parametrize("seed", range(30))
def test_every_file_is_used_or_reported_and_no_image_is_in_both_splits(tmp_path, seed):
    seed_by_path = write_random_dataset(tmp_path, np.random.default_rng(seed))
    selection = select_data(open_dataset(tmp_path))
    files = {
        path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()
    }
    usage, paths = selection.compute_file_usage(), selection.list_image_paths()
    warnings = "\n".join(selection.list_warnings())
    excluded = [file for names in usage.excluded.values() for file in names]
    assert sorted([*usage.used, *excluded]) == sorted(files - {"classes.txt", "data.yaml"})
    assert usage.used & seed_by_path.keys() == {*paths["train"], *paths["test"]}
    assert all(reason in warnings for reason in usage.excluded)
    train, test = ({seed_by_path[path] for path in paths[role]} for role in ("train", "test"))
    assert test
    assert not train & test
    for image in selection.train_images + selection.scored_images:
        seed = seed_by_path[selection.dataset.get_relative_path(image.image)]
        assert image.boxes.tolist() == ([[seed, 5, 40 + seed, 50]] if seed < 200 else [])
    scored = {image.id for image in selection.scored_images}
    for image in selection.test_images:  # Only duplicates are excluded from scoring.
        assert (
            image.id in scored
            or seed_by_path[selection.dataset.get_relative_path(image.image)] in train
        )


def test_a_resized_duplicate_is_found_but_not_a_frame_whose_pixels_changed(tmp_path):
    large = make_image(0).resize((970, 610), Image.Resampling.BICUBIC)
    (tmp_path / "train").mkdir(), large.save(tmp_path / "train/a.jpg")
    write_file(tmp_path / "train/a.xml", make_voc_xml([("cat", (103, 98, 504, 400))], ""))
    changed = make_image(0)
    changed.paste("white", (60, 20, 66, 26))
    for name, objects in (
        ("copy", CAT_OBJECTS),
        ("relabelled", [("cat", (13, 10, 53, 40))]),
        ("changed", CAT_OBJECTS),
    ):
        write_file(tmp_path / f"val/{name}.xml", make_voc_xml(objects))
        (changed if name == "changed" else make_image(0)).save(
            tmp_path / f"val/{name}.png", compress_level=len(name) % 9
        )
    assert [image.id for image in select_data(open_dataset(tmp_path)).scored_images] == ["changed"]


def test_a_test_split_of_only_duplicates_is_rejected(tmp_path):
    write_file(write_image(tmp_path / "train/a.png").with_suffix(".xml"), make_voc_xml(CAT_OBJECTS))
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    with pytest.raises(InputError, match="every image of val is a duplicate"):
        select_data(open_dataset(tmp_path))
    assert len(set(select_data(open_dataset(tmp_path), test="none").get_group_keys())) == 1


def test_the_duplicate_search_is_cached_until_an_image_changes(tmp_path, monkeypatch):
    root, cache_path = write_dataset(tmp_path / "set", "xml by split"), tmp_path / "cache"
    assert len(select_data(open_dataset(root, "auto", cache_path)).scored_images) == 2
    with monkeypatch.context() as patch:
        patch.setattr(holdout, "load_thumbnails", None)
        assert len(select_data(open_dataset(root, "auto", cache_path)).scored_images) == 2
    shutil.copy(root / "train/001.png", root / "val/002.png")
    assert len(select_data(open_dataset(root, "auto", cache_path)).scored_images) == 1


def test_a_class_that_only_the_test_split_has_is_reported_and_scored(tmp_path):
    write_file(
        write_dataset(tmp_path, "voc") / "Annotations/002.xml",
        make_voc_xml([("emu", (1, 1, 9, 9))]),
    )
    selection = select_data(open_dataset(tmp_path))
    assert (selection.classes, selection.scored_classes) == (CLASS_NAMES, [*CLASS_NAMES, "emu"])
    assert selection.list_warnings() == ["not trained, so their test objects count as missed: emu"]
    assert select_data(open_dataset(tmp_path), classes=["cat"]).scored_classes == ["cat"]


@pytest.mark.parametrize(
    ("layout", "orientation", "exif", "size", "is_reported"),
    [
        ("flat xml", 3, "auto", IMAGE_SIZE, True),
        ("flat xml", 3, "upright", IMAGE_SIZE, False),
        ("flat xml", 6, "auto", IMAGE_SIZE, False),
        ("flat yolo", 6, "auto", IMAGE_SIZE[::-1], True),
        ("flat yolo", 6, "stored", IMAGE_SIZE, False),
    ],
)
def test_an_orientation_that_the_size_leaves_ambiguous_is_reported(
    tmp_path, layout, orientation, exif, size, is_reported
):
    tag = Image.Exif()
    tag[0x0112] = orientation
    save_image(write_dataset(tmp_path, layout) / "001.png", 0, exif=tag)
    selection = select_data(open_dataset(tmp_path, exif), test="none")
    assert selection.train_images[0].size == size
    assert (
        any("data.exif=stored" in warning for warning in selection.list_warnings()) == is_reported
    )
