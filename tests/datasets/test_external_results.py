import json
from pathlib import Path

import pytest

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.formats.results.voc import format_results, get_detection_file_name
from esslocal.formats.results.writer import open_writer
from esslocal.utils.errors import InputError
from tests.formats.samples import (
    IMAGE_SIZE,
    make_voc_xml,
    make_yolo_text,
    write_dataset,
    write_file,
    write_image,
)

EXPECTED_DETECTIONS = Detections.of(
    "dog", [0.5, -2], [[0, 1, 9, 20.5], [3, 4, 5, 6]], ["002", "my photo.v2"]
)
VOC_LINES = "002 0.5 1 2 9 20.5\nmy photo.v2 -2 4 5 5 6\n"
CSV_HEADER = "image,class,score,left,top,right,bottom\n"


def read_val_results(path, layout="voc", shift=None):
    dataset = open_dataset(write_dataset(path.parent / "set", layout))
    detections, classes = read_results(path, "val", dataset, dataset.read("val"), shift)
    return list(detections), classes


def test_lines_are_one_based_and_inclusive():
    assert format_results(EXPECTED_DETECTIONS) == VOC_LINES


def test_a_directory_matches_classes_in_any_case_and_counts_empty_files(tmp_path):
    directory = tmp_path / "results"
    write_file(directory / "comp4_det_val_DOG.txt", "\ufeff" + VOC_LINES.replace("\n", " \r\n\r\n"))
    write_file(directory / get_detection_file_name("val", "../a/b%"), "")
    write_file(directory / "comp3_det_trainval_cat.txt", "other split")
    assert read_val_results(directory) == (list(EXPECTED_DETECTIONS), ["../a/b%", "dog"])


@pytest.mark.parametrize(
    "content",
    [
        CSV_HEADER + "photos/002.png,Dog,0.5,0,1,9,20.5\nC:\\a\\my photo.v2.png,dog,-2,3,4,5,6",
        "sep=;\r\nResults;;\r\nNote;Class;IMAGE;score;left;top;right;bottom\r\n"
        ';dog;2;0,5;0;1;9;20,5\r\n;;;\r\n"a;b";dog;my photo.v2;-2;3;4;5;6\r\n',
        (CSV_HEADER + "002,dog,5e-1,0,1,9,20.5\nmy photo.v2,dog,-2,3,4,5,6").replace(",", "\t"),
    ],
    ids=["paths", "from a spreadsheet", "tabs"],
)
def test_csv_dialects(tmp_path, content):
    assert read_val_results(write_file(tmp_path / "results.csv", content)) == (
        list(EXPECTED_DETECTIONS),
        ["cat", "dog"],
    )


def test_coco_results_use_the_ids_of_the_split_and_score_every_class(tmp_path):
    rows = [
        {"image_id": 10, "category_id": 7, "score": 0.5, "bbox": [0, 1, 9, 19.5]},
        {"image_id": 11, "category_id": 7, "score": -2, "bbox": [3, 4, 2, 2]},
    ]
    path = write_file(tmp_path / "results.json", json.dumps(rows))
    assert read_val_results(path, "coco") == (list(EXPECTED_DETECTIONS), ["cat", "dog"])
    with pytest.raises(InputError, match="id 1' is not in split val"):
        read_val_results(write_file(path, json.dumps([rows[0] | {"image_id": 1}])), "coco")


def test_detections_on_unlabelled_images_are_dropped(tmp_path):
    write_image(tmp_path / "set/val/new.png")
    path = write_file(tmp_path / "comp3_det_val_dog.txt", VOC_LINES + "new 9 1 1 5 5\n")
    assert read_val_results(path, "xml by split") == (list(EXPECTED_DETECTIONS), ["dog"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("comp3_det_val_dog.txt", VOC_LINES + "001 1 1 1 5 5", "image '001' is not in split val"),
        ("comp3_det_val_dog.txt", VOC_LINES + "../002 1 1 1 5 5", "not in split val"),
        ("comp3_det_val_dog.txt", VOC_LINES + "002 1 1 5 5\n" + VOC_LINES, "line 3"),
        ("comp3_det_val_dog.txt", VOC_LINES + "002", "line 3"),
        ("comp3_det_val_dog.txt", "002 nan 1 1 5 5", "line 1"),
        ("comp3_det_val_dog.txt", "002 1 30 30 5 5", "ends before it starts"),
        ("comp3_det_val_dog.txt", VOC_LINES.encode("utf-16"), "UTF-8"),
        ("comp3_det_test_dog.txt", VOC_LINES, "comp3_det_val_CLASS"),
        ("results.csv", "002,dog,1,1,1,5,5", "no header"),
        ("results.csv", CSV_HEADER + "002,dog,0,5,1,1,5,5", "line 2"),
        ("results.csv", CSV_HEADER.replace(",", ";") + "002;dog;0,5;1;1;1.500;5", "line 2"),
        ("results.csv", CSV_HEADER + "002,1,0.5,1,1,5,5", "classes are numbers"),
        ("results.csv", "image,score,x1,y1,x2,y2\n002,1,1,1,5,5", "no column names the classes"),
        ("results.csv", CSV_HEADER + "002,dog,1,.1,.1,.5,.5\n002,dog,1,1,1,5,5", "one unit"),
        ("results.json", '[{"image":2,"class":"dog","score":1,"box":[0,0,0.5,1]}]', "fractions"),
        ("results.json", '[{"score": 1}]', "item 0"),
        ("results.json", '[{"score": 1', "not a list of detections"),
    ],
)
def test_invalid_results_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_val_results(write_file(tmp_path / name, content))


@pytest.mark.parametrize("count", [1, 2])
def test_category_ids_that_are_off_by_one_are_rejected(tmp_path, count):
    rows = [
        {"image_id": "my photo.v2", "category_id": 1, "score": 1, "bbox": [0, 0, 7, 9]},
        {"image_id": "002", "category_id": 2, "score": 1, "bbox": [11, 13, 13, 37]},
    ]
    path = write_file(tmp_path / "predictions.json", json.dumps(rows[:count]))
    with pytest.raises(InputError, match=r"off by one.*--category-shift=-1"):
        read_val_results(path, "ultralytics")
    assert [detection.label for detection in read_val_results(path, "ultralytics", -1)[0]] == [
        "cat",
        "dog",
    ][:count]


@pytest.mark.parametrize("layout", ["voc", "coco", "ultralytics"])
@pytest.mark.parametrize("format_name", ["yolo", "voc", "labelme", "coco-dataset"])
def test_label_formats_round_trip_as_results(tmp_path, layout, format_name):
    path = tmp_path / ("results.json" if format_name == "coco-dataset" else "results")
    with open_writer(format_name, path, ["dog", "cat"], {}, with_scores=True) as write_detections:
        for image_id, detections in EXPECTED_DETECTIONS.group_by_image().items():
            write_detections(Path(f"{image_id}.png"), IMAGE_SIZE, detections)
    assert read_val_results(path, layout) == (list(EXPECTED_DETECTIONS), ["cat", "dog"])


@pytest.mark.parametrize(
    ("line", "score"),
    [("1 0.5 0.5 1 1 0.25", 0.25), ("1 0 0 1 0 1 1 0.25", 0.25), ("1 0.5 0.5 1 1", 1)],
    ids=["box", "polygon", "no confidence"],
)
def test_yolo_results_without_a_class_list_use_the_dataset_ids(tmp_path, caplog, line, score):
    write_file(tmp_path / "predict/labels/002.txt", line)
    detections, _ = read_val_results(tmp_path / "predict", "ultralytics")
    assert detections == [("dog", score, (0, 0, *IMAGE_SIZE), "002")]
    assert ("no confidence" in caplog.text) == (score == 1)


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        ("voc", "002.txt", "1 .5 .5 .2 .2 .9", "add a classes.txt"),
        ("coco", "002.txt", "3 .5 .5 .2 .2 .9", "add a classes.txt"),
        ("ultralytics", "002.txt", "1 50 50 20 20 .9", "002.txt, line 1"),
        ("ultralytics", "002.txt", "dog .5 .5 .2 .2 .9", "002.txt, line 1"),
        ("ultralytics", "002.txt", "1 .5 .5 .2 .2 .9\n1 .5 .5 .2 .2", "002.txt: some lines"),
        ("ultralytics", "002.txt", "1 .5 .5 .2 .2 .9 3", "track id"),
        ("ultralytics", "001.txt", "1 .5 .5 .2 .2 .9", "'001' is not in split val"),
        ("voc", "002.xml", make_voc_xml([("dog", (0, 0, 5, 5))]), "002.xml.*<score>"),
    ],
)
def test_invalid_per_image_results_are_rejected(tmp_path, layout, name, content, message):
    with pytest.raises(InputError, match=message):
        read_val_results(write_file(tmp_path / "results" / name, content).parent, layout)


@pytest.mark.parametrize("prefix", ["", "im"])
@pytest.mark.parametrize("has_stems", [False, True])
@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_image_ids_may_be_coco_ids_or_stems(tmp_path, prefix, has_stems, suffix):
    stems = sorted(f"{prefix}{number}" for number in range(1, 21))
    boxes = [[2 * index, 0, 30, 30] for index in range(20)]  # Neighbours overlap by over half.
    content = {
        "images": [{"id": id, "file_name": f"{stem}.jpg"} for id, stem in enumerate(stems, 1)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": id, "category_id": 1, "bbox": bbox} for id, bbox in enumerate(boxes, 1)
        ],
    }
    dataset = open_dataset(write_file(tmp_path / "set/instances_val.json", json.dumps(content)))
    rows = [
        row | {"score": 1, "image_id": stem if has_stems else row["image_id"]}
        for row, stem in zip(content["annotations"], stems, strict=True)
    ]
    lines = "".join(f"{row['image_id']},cat,1,{row['bbox'][0]},0,30,30\n" for row in rows)
    text = json.dumps(rows) if suffix == "json" else f"image_id,class,score,x,y,w,h\n{lines}"
    path = write_file(tmp_path / f"results.{suffix}", text)
    assert read_results(path, "val", dataset, dataset.read("val"))[0].images.tolist() == stems


@pytest.mark.parametrize(
    "line", ["1 {box} 0.75", "1 0.75 {box}", "1 {box} .2 .3 .9 0.75", "1 {box} .2 .3 .1 .6 0.75"]
)
def test_yolo_line_layout_is_chosen_by_the_ground_truth(tmp_path, line):
    box = (11, 13, 24, 50)
    content = line.format(box=make_yolo_text([("dog", box)])[2:].strip())
    directory = write_file(tmp_path / "results/002.txt", content).parent
    assert read_val_results(directory, "ultralytics")[0] == [("dog", 0.75, box, "002")]
