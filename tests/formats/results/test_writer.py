import json
import ntpath
import shutil
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools.coco import COCO

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.formats.results import writer
from esslocal.formats.results.writer import open_writer
from esslocal.utils import relative_paths
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import UniquePathAllocator
from tests.formats.samples import (
    IMAGE_SIZE,
    make_coco_dataset,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)

CLASS_NAMES = ["dog", '=1+1, "<b>é"']
SAMPLE_DETECTIONS = Detections.of(CLASS_NAMES, [0.25, -3], [[0, 1, 9, 20], [3, 4, 97, 61]])


@pytest.mark.parametrize("format_name", ["csv", "json", "coco"])
def test_results_file_round_trips(tmp_path, format_name):
    dataset = open_dataset(write_dataset(tmp_path / "set", "voc"))
    path = tmp_path / ("out/found.csv" if format_name == "csv" else "found.json")
    with open_writer(format_name, path, CLASS_NAMES, {}) as write_detections:
        write_detections(Path("a/002.png"), IMAGE_SIZE, SAMPLE_DETECTIONS)
        assert "dog" in path.read_text("utf-8"), "rows are streamed"
        write_detections(Path("a/my photo.v2.png"), IMAGE_SIZE, SAMPLE_DETECTIONS.select(slice(0)))
    detections, _ = read_results(path, "val", dataset, dataset.read("val"))
    assert list(detections) == list(SAMPLE_DETECTIONS.with_image_id("002"))


@pytest.mark.parametrize("format_name", ["voc", "yolo", "labelme"])
def test_per_image_output_reads_back_as_a_dataset(tmp_path, format_name):
    image = write_dataset(tmp_path / "set", "flat xml") / "002.png"
    with open_writer(
        format_name, tmp_path / "out", CLASS_NAMES, {"DOG": 2, CLASS_NAMES[1]: 0}
    ) as write_detections:
        write_detections(image, IMAGE_SIZE, SAMPLE_DETECTIONS)
    shutil.copy(image, tmp_path / "out")
    expected = [(detection.label, detection.box) for detection in SAMPLE_DETECTIONS]
    assert summarize_annotations(open_dataset(tmp_path / "out").read("all")) == {"002": expected}


@pytest.mark.parametrize(("format_name", "suffix"), [("voc", "xml"), ("yolo", "txt")])
def test_per_image_output_avoids_existing_files_and_stem_collisions(tmp_path, format_name, suffix):
    existing_file = write_file(tmp_path / f"X.{suffix}", "mine")
    with open_writer(format_name, tmp_path, CLASS_NAMES, {}) as write_detections:
        write_detections(Path("a/x.jpg"), IMAGE_SIZE, SAMPLE_DETECTIONS)
        write_detections(Path("b/x.png"), IMAGE_SIZE, SAMPLE_DETECTIONS)
    assert existing_file.read_text() == "mine"
    assert sorted(path.stem for path in tmp_path.glob("x*")) == ["x-2", "x-3"]


def test_csv_formulas_are_escaped(capsys):
    with open_writer("csv", None, CLASS_NAMES, {}) as write_detections:
        write_detections(Path("@a.png"), IMAGE_SIZE, SAMPLE_DETECTIONS.select(slice(1, 2)))
    assert capsys.readouterr().out.splitlines()[1] == '\'@a.png,"\'=1+1, ""<b>é""",-3.0,3,4,97,61'


def test_pycocotools_loads_the_output_against_its_source(tmp_path):
    dataset, path = (
        open_dataset(write_dataset(tmp_path / "set", "flat coco")),
        tmp_path / "found.json",
    )
    with open_writer(
        "coco", path, ["dog"], dataset.get_category_ids("all"), dataset.image_ids
    ) as write_detections:
        write_detections(
            tmp_path / "set/images/002.png", IMAGE_SIZE, SAMPLE_DETECTIONS.select(slice(1))
        )
    (row,) = COCO(tmp_path / "set/result.json").loadRes(str(path)).anns.values()
    assert (row["image_id"], row["category_id"], row["bbox"]) == (11, 7, [0, 1, 9, 19])


def test_coco_ids_are_numeric_stems_and_unique(capsys):
    with open_writer("coco", None, CLASS_NAMES, {}) as write_detections:
        for name in ("a/007.jpg", "b/7.jpg", "cat.jpg"):
            write_detections(Path(name), IMAGE_SIZE, SAMPLE_DETECTIONS.select(slice(1)))
    rows = json.loads(capsys.readouterr().out)
    assert [row["image_id"] for row in rows] == [7, "b/7.jpg", "cat"]


def test_per_image_format_requires_a_directory():
    with pytest.raises(InputError, match="-o"), open_writer("yolo", None, CLASS_NAMES, {}):
        pass


@pytest.mark.parametrize("stem", ["../x", "..", "a\\b:c", "猫" * 200])
def test_allocated_paths_stay_in_their_directory(tmp_path, stem):
    write_file(UniquePathAllocator(tmp_path).allocate_path(stem, ".png"), "")
    assert len(list(tmp_path.glob("[!.]*.png"))) == 1


@pytest.mark.parametrize("format_name", ["csv", "json", "coco", "coco-dataset", "counts"])
@pytest.mark.parametrize("detections", [SAMPLE_DETECTIONS, SAMPLE_DETECTIONS.select(slice(0))])
def test_only_unmodified_results_are_replaced_without_force(tmp_path, format_name, detections):
    def write_results(path, force=False):
        with open_writer(format_name, path, CLASS_NAMES, {}, force=force) as write_detections:
            write_detections(Path("a.png"), IMAGE_SIZE, detections)
        return path.read_bytes()

    expected = write_results(write_file(tmp_path / "out", ""))
    assert write_results(tmp_path / "out") == expected
    for foreign_content in (
        json.dumps(make_coco_dataset(["001"])),
        "image,class,left\n",
        '[{"image_id": 1}]',
        "[]",
    ):
        with pytest.raises(InputError, match="--force"):
            write_results(write_file(tmp_path / "out", foreign_content))
        assert (tmp_path / "out").read_text() == foreign_content
    assert write_results(tmp_path / "out", force=True) == expected


@pytest.mark.parametrize(
    ("class_list", "content"),
    [("labels/val/classes.txt", "emu\nDog\n"), ("data.yaml", "names: [emu, dog]")],
)
def test_yolo_output_uses_the_existing_class_list(tmp_path, class_list, content):
    write_file(tmp_path / class_list, content)
    with open_writer("yolo", tmp_path / "labels/val", ["dog"], {"dog": 0}) as write_detections:
        write_detections(Path("a.png"), IMAGE_SIZE, SAMPLE_DETECTIONS.select(slice(1)))
    assert (tmp_path / "labels/val/a.txt").read_text().startswith("1 ")
    assert sum(path.is_file() for path in tmp_path.rglob("[!.]*")) == 2
    with pytest.raises(InputError, match="lacks cat"):
        open_writer("yolo", tmp_path / "labels/val", ["cat"], {}).__enter__()


@pytest.mark.parametrize("format_name", ["voc", "yolo", "labelme", "coco-dataset"])
def test_supervision_loads_the_same_boxes_and_classes(tmp_path, format_name):
    dataset_class = pytest.importorskip("supervision").DetectionDataset
    image_directory, output_path, classes = tmp_path / "images", tmp_path / "out", ["dog", "猫"]
    detections = Detections.of(classes[::-1], [0.9, 0.5], [[0, 1, 9, 20], [3, 4, 97, 61]])
    with open_writer(format_name, output_path, classes, {}) as write_detections:
        write_detections(write_image(image_directory / "a.png"), IMAGE_SIZE, detections)
        write_detections(
            write_image(image_directory / "b.png"), IMAGE_SIZE, detections.select(slice(0))
        )
    if format_name == "yolo":
        names = (output_path / "classes.txt").read_text("utf-8").split()
        class_list = write_file(tmp_path / "data.yaml", json.dumps({"names": names}))
        loaded = dataset_class.from_yolo(str(image_directory), str(output_path), str(class_list))
    else:
        name = {"voc": "pascal_voc", "coco-dataset": "coco"}.get(format_name, format_name)
        loaded = getattr(dataset_class, f"from_{name}")(str(image_directory), str(output_path))
    first, second = (loaded.annotations[path] for path in sorted(loaded.image_paths))
    assert ([loaded.classes[index] for index in first.class_id], len(second)) == (classes[::-1], 0)
    np.testing.assert_allclose(first.xyxy, detections.boxes, atol=1e-4)


def test_edited_coco_dataset_is_not_replaced(tmp_path):
    with open_writer(
        "coco-dataset", path := tmp_path / "a.json", CLASS_NAMES, {}
    ) as write_detections:
        write_detections(write_image(tmp_path / "a.png"), IMAGE_SIZE, SAMPLE_DETECTIONS)
    assert [row["bbox"] for row in COCO(path).anns.values()] == [[0, 1, 9, 19], [3, 4, 94, 57]]
    write_file(path, path.read_text().replace("19]", "18]"))
    with pytest.raises(InputError, match="--force"):
        open_writer("coco-dataset", path, CLASS_NAMES, {}).__enter__()


@pytest.mark.parametrize(("with_scores", "column_count"), [(False, 5), (True, 6)])
def test_yolo_has_the_score_only_on_request(tmp_path, with_scores, column_count):
    with open_writer(
        "yolo", tmp_path, CLASS_NAMES, {}, with_scores=with_scores
    ) as write_detections:
        write_detections(Path("a.png"), IMAGE_SIZE, SAMPLE_DETECTIONS)
    assert np.loadtxt(tmp_path / "a.txt").shape == (2, column_count)


def test_counts_have_a_row_for_every_class(capsys):
    with open_writer("counts", None, ["cat", "dog"], {}) as write_detections:
        write_detections(Path("a.png"), IMAGE_SIZE, SAMPLE_DETECTIONS.select(np.array([0, 0])))
    assert capsys.readouterr().out == "image,class,count\na.png,cat,0\na.png,dog,2\n"


def test_image_paths_on_another_windows_drive_stay_absolute(monkeypatch):
    for module in (writer, relative_paths):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath))
    images = [*map(PureWindowsPath, ["C:/a/1.png", "C:/a/b/2.png", "D:/3.png"])]
    assert writer._list_file_names(images[:2]) == ["1.png", "b/2.png"]
    assert writer._list_file_names(images) == ["C:/a/1.png", "C:/a/b/2.png", "D:/3.png"]
    names = [relative_paths.make_relative_path(image, "C:/a/b") for image in images]
    assert names == ["../1.png", "2.png", "D:/3.png"]
