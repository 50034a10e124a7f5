"""Shapes and file variants from labelme, X-AnyLabeling, CVAT, Label Studio and spreadsheets."""

import json

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.selection import select_data
from esslocal.utils.errors import InputError
from tests.formats.samples import (
    OBJECTS_BY_IMAGE,
    make_label_studio_region,
    summarize_annotations,
    write_dataset,
    write_file,
    write_image,
)


def read_boxes(root, name, content):
    """Return the boxes of image `a`, and the number of its shapes that were skipped."""
    write_image(root / "a.png")
    write_file(root / name, content if isinstance(content, str) else json.dumps(content))
    dataset = open_dataset(root)
    boxes = [box for _, box in summarize_annotations(dataset.read("all"))["a"]]
    return [pytest.approx(box, abs=0.01) for box in boxes], len(dataset.skipped_shapes.get("a", ()))


@pytest.mark.parametrize(
    ("shape_type", "points", "box"),
    [
        (None, [[5, 9], [20, 2], [11, 30]], (5, 2, 20, 30)),
        ("rectangle", [[5, 2], [20, 2], [20, 30], [5, 30]], (5, 2, 20, 30)),
        ("rotation", [[10, 0], [20, 10], [10, 20], [0, 10]], (0, 0, 20, 20)),
        ("circle", [[20, 30], [23, 34]], (15, 25, 25, 35)),
        ("mask", [[5, 2], [19, 29]], (5, 2, 20, 30)),
        ("point", [[5, 2]], None),
        ("linestrip", [[5, 2], [9, 9], [20, 3]], None),
    ],
)
def test_labelme_shapes(tmp_path, shape_type, points, box):
    content = {"shapes": [{"label": "cat", "points": points, "shape_type": shape_type}]}
    assert read_boxes(tmp_path, "a.json", content) == (([box], 0) if box else ([], 1))


def test_labelme_polygons_of_one_group_are_one_object(tmp_path):
    shapes = [
        {"label": "cat", "points": [[x, 1], [x + 5, 2], [x, 9]], "group_id": group}
        for x, group in ((0, 1), (20, 1), (40, None))
    ]
    assert read_boxes(tmp_path, "a.json", {"shapes": shapes})[0] == [(0, 1, 25, 9), (40, 1, 45, 9)]


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('box xtl="40" ytl="50" xbr="120" ybr="70" rotation="90.00"', (70, 20, 90, 100)),
        ('polygon points="5.0,9;20,2;11,30"', (5, 2, 20, 30)),
        ('ellipse cx="20" cy="30" rx="10" ry="5" rotation="90"', (15, 20, 25, 40)),
        ('ellipse cx="20" cy="30" rx="5" ry="5" rotation="45"', (15, 25, 25, 35)),
        ('mask rle="0, 6" left="4" top="5" width="3" height="2"', (4, 5, 7, 7)),
        ('points points="5,9"', None),
        ("tag", None),
    ],
)
def test_cvat_shapes(tmp_path, shape, box):
    content = f'<annotations><image name="a.png"><{shape} label="cat"/></image></annotations>'
    assert read_boxes(tmp_path, "annotations.xml", content) == (([box], 0) if box else ([], 1))


def test_cvat_tracks_are_interpolated(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="{}" ytl="0" xbr="50" ybr="9"/>'.format
    track = f'<track id="0" label="cat">{box(1, 0, 10)}{box(3, 0, 20)}{box(4, 1, 20)}</track>'
    write_file(tmp_path / "annotations.xml", f"<annotations>{track}</annotations>")
    for frame in range(6):
        write_image(tmp_path / f"images/frame_{frame:06}.PNG", frame)
    objects_by_frame = summarize_annotations(open_dataset(tmp_path).read("all")).values()
    assert [[box[0] for _, box in objects] for objects in objects_by_frame] == [
        [],
        [10],
        [15],
        [20],
        [],
        [],
    ]
    for path in sorted((tmp_path / "images").iterdir()):
        path.rename(path.with_name(f"{int(path.stem[6:]) + 1}.png"))
    with pytest.raises(InputError, match="counts frames from 0"):
        open_dataset(tmp_path)


def make_result(**values):
    return {"id": "r", "original_width": 200, "original_height": 100, "value": values}


@pytest.mark.parametrize(
    ("results", "box"),
    [
        ([make_label_studio_region("cat", 40, 10, 70, 30, rotation=90)], (20, 10, 40, 40)),
        ([make_result(points=[[5, 9], [20, 2], [11, 30]], polygonlabels=["cat"])], (10, 2, 40, 30)),
        ([make_result(x=10, y=30, radiusX=5, radiusY=5, ellipselabels=["cat"])], (10, 25, 30, 35)),
        (
            [make_result(x=10, y=10, width=5, height=5), make_result(labels=["cat"])],
            (20, 10, 30, 15),
        ),
        ([make_result(x=10, y=10, width=0.3, keypointlabels=["cat"])], None),
        ([make_result(format="rle", rle=[0, 1], brushlabels=["cat"])], None),
    ],
)
def test_label_studio_regions(tmp_path, results, box):
    cancelled = {"was_cancelled": True, "result": []}
    data = {"image": "https://bucket.example/x/a.png?signature=1.2"}
    task = {"data": data, "annotations": [{"result": results}, cancelled]}
    assert read_boxes(tmp_path, "export.json", [task]) == (([box], 0) if box else ([], 1))


def test_label_studio_json_min_and_predictions(tmp_path):
    box = make_label_studio_region("cat", 3, 5, 40, 31)
    minimal_task = {"image": "/data/local-files/?d=set/a.png", "tag": [box | box["value"]]}
    assert read_boxes(tmp_path, "export.json", [minimal_task]) == ([(3, 5, 40, 31)], 0)
    task = {"data": {"image": "a.png"}, "annotations": [], "predictions": [{"result": [box]}]}
    dataset = open_dataset(write_file(tmp_path / "export.json", json.dumps([task])))
    assert (dataset.read("all"), len(dataset.read("all", drafts=True))) == ([], 1)


@pytest.mark.parametrize(
    "content",
    [
        "image,label,x,y,width,height\na.png,cat,3,5,37,26",
        "Title\r\nImage ID;X_min;Y_min;X_max;Y_max;Name\r\na;3,0;5;40;31;cat\r\n;;;;;",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,3,5,37,26,a.png,97,61",
        "path\tcx\tcy\tw\th\nC:\\x\\a.png\t0.221649\t0.295082\t0.381443\t0.426230",
    ],
)
def test_csv_with_common_column_names(tmp_path, content):
    assert read_boxes(tmp_path, "boxes.csv", content) == ([(3, 5, 40, 31)], 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a.png,cat,.5,.5,.1,.1", "corner or the centre"), ("a.png,cat,3,5,,9", "line 2")],
)
def test_ambiguous_or_incomplete_csv_is_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_boxes(tmp_path, "boxes.csv", f"image,class,x,y,w,h\n{rows}")


def test_detections_and_unrelated_tables_are_not_labels(tmp_path):
    write_file(write_dataset(tmp_path, "flat xml") / "log.csv", "epoch,x,loss\n1,2,3")
    write_file(
        tmp_path / "found.csv", "image,class,score,left,top,right,bottom\n001.png,emu,1,0,0,5,5"
    )
    write_file(tmp_path / "002.json", '{"camera": 1}')
    selection = select_data(open_dataset(tmp_path), test="none")
    assert summarize_annotations(selection.train_images) == OBJECTS_BY_IMAGE
    assert [*selection.compute_file_usage().excluded.values()] == [["002.json"], ["found.csv"]]
