"""One small dataset in each supported layout, written without the package's own writers."""

import json
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from hypothesis import HealthCheck, settings
from PIL import Image

IMAGE_SIZE = (97, 61)
OBJECTS_BY_IMAGE = {
    "001": [("cat", (3, 5, 40, 31)), ("dog", (50, 0, 97, 61))],
    "002": [("dog", (11, 13, 24, 50))],
    "003": [],
    "my photo.v2": [("cat", (0, 0, 7, 9))],
}
IMAGES_BY_SPLIT = {"train": ["001", "003"], "val": ["002", "my photo.v2"]}
CLASS_NAMES = ["cat", "dog"]

fuzz_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, IMAGE_SIZE[::-1], np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def make_voc_xml(objects, header="<size><width>97</width><height>61</height></size>"):
    body = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for label, (left, top, right, bottom) in objects
    )
    return f"<annotation>{header}\n{body}</annotation>"


def make_pascal_text(objects):
    return (
        f"Image size (X x Y x C) : 97 x 61 x 3\r\nObjects with ground truth : {len(objects)}\r\n"
        + "".join(
            f'Original label for object {number} "PAS{label}" : "other"\r\n'
            f'Bounding box for object {number} "PAS{label}" (Xmin, Ymin) - (Xmax, Ymax) : '
            f"({left + 1}, {top + 1}) - ({right}, {bottom})\r\n"
            for number, (label, (left, top, right, bottom)) in enumerate(objects, 1)
        )
    )


def make_yolo_text(objects):
    return "".join(
        f"{CLASS_NAMES.index(label)} {(left + right) / 194:.6f} {(top + bottom) / 122:.6f} "
        f"{(right - left) / 97:.6f} {(bottom - top) / 61:.6f}\n"
        for label, (left, top, right, bottom) in objects
    )


def make_coco_dataset(image_ids):
    """Return a COCO dataset whose image ids start at 10. Category 3 is cat, and 7 is dog."""
    objects = [
        (number, *item)
        for number, image_id in enumerate(image_ids, 10)
        for item in OBJECTS_BY_IMAGE[image_id]
    ]
    return {
        "images": [
            {"id": number, "file_name": f"{image_id}.png", "width": 97, "height": 61}
            for number, image_id in enumerate(image_ids, 10)
        ],
        "categories": [{"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": number,
                "category_id": 3 if label == "cat" else 7,
                "bbox": [left, top, right - left, bottom - top],
                "area": 1,
                "iscrowd": 0,
            }
            for annotation_id, (number, label, (left, top, right, bottom)) in enumerate(objects, 1)
        ],
    }


def make_labelme_json(objects):
    shapes = [
        {"label": label, "points": [box[2:], box[:2]], "shape_type": "rectangle"}
        for label, box in objects
    ]
    return json.dumps({"version": "5.4.1", "shapes": shapes, "imageHeight": 61, "imageWidth": 97})


def make_cvat_xml(image_ids):
    format_box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'.format
    images = ""
    for index, image_id in enumerate(image_ids):
        boxes = "".join(format_box(label, *box) for label, box in OBJECTS_BY_IMAGE[image_id])
        images += f'<image id="{index}" name="{image_id}.png" width="97" height="61">\n'
        images += f"{boxes}</image>\n"
    return f"<annotations><version>1.1</version>\n{images}</annotations>"


def make_label_studio_region(label, left, top, right, bottom, **value):
    """Return a Label Studio result for a box in pixels. `value` overrides its fields."""
    position = {"x": left / 0.97, "y": top / 0.61}
    size = {"width": (right - left) / 0.97, "height": (bottom - top) / 0.61}
    return {
        "from_name": "tag",
        "to_name": "img",
        "type": "rectanglelabels",
        "original_width": 97,
        "original_height": 61,
        "value": position | size | {"rectanglelabels": [label]} | value,
    }


def make_label_studio_json(image_ids):
    tasks = [
        {
            "data": {"photo": f"/data/upload/3/0badcafe-{quote(image_id)}.png"},
            "annotations": [
                {
                    "result": [
                        make_label_studio_region(label, *box)
                        for label, box in OBJECTS_BY_IMAGE[image_id]
                    ]
                }
            ],
            "predictions": [],
        }
        for image_id in image_ids
    ]
    return json.dumps(tasks, indent=1)


def make_csv_text(image_ids):
    rows = (
        f"{image_id}.png,97,61,{label},{','.join(map(str, box))}\n"
        for image_id in image_ids
        for label, box in OBJECTS_BY_IMAGE[image_id] or [("", [""] * 4)]
    )
    return "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(rows)


def make_coco_json(image_ids):
    return json.dumps(make_coco_dataset(image_ids), indent=1)


class Layout(NamedTuple):
    """The path templates of a dataset layout, and the function that formats its annotations."""

    image: str
    annotation: str
    make_content: Callable
    split_list: str | None = None
    extra_files: dict[str, str] | None = None


def make_data_yaml(train, val, names):
    return {"data.yaml": f"path: /elsewhere\ntrain: {train}\nval: {val}\nnames: {names}\n"}


CLASS_LIST_FILES = {"classes.txt": "cat\ndog\n"}
DATASET_LAYOUTS = {
    "voc": Layout(
        "JPEGImages/{id}", "Annotations/{id}.xml", make_voc_xml, "ImageSets/Main/{split}.txt"
    ),
    "voc2006": Layout(
        "PNGImages/{id}", "Annotations/{id}.txt", make_pascal_text, "ImageSets/{split}.txt"
    ),
    "inria": Layout("{Split}/pos/{id}", "{Split}/annotations/{id}.txt", make_pascal_text),
    "xml by split": Layout("{split}/{id}", "{split}/{id}.xml", make_voc_xml),
    "xml in odd folders": Layout(
        "pics/{id}", "marks/{id}.XML", make_voc_xml, "ImageSets/{split}.txt"
    ),
    "coco": Layout("{split}2017/{id}", "annotations/instances_{split}2017.json", make_coco_json),
    "roboflow coco": Layout("{valid}/{id}", "{valid}/_annotations.coco.json", make_coco_json),
    "darknet": Layout(
        "obj/{id}", "obj/{id}.txt", make_yolo_text, "{valid}.txt", {"obj.names": "cat\r\ndog"}
    ),
    "yolo": Layout(
        "images/{split}/{id}",
        "labels/{split}/{id}.txt",
        make_yolo_text,
        extra_files=CLASS_LIST_FILES,
    ),
    "ultralytics": Layout(
        "images/{split}/{id}",
        "labels/{split}/{id}.txt",
        make_yolo_text,
        extra_files=make_data_yaml("images/train", "[images/val]", "{0: cat, 1: dog}"),
    ),
    "roboflow yolo": Layout(
        "{valid}/images/{id}",
        "{valid}/labels/{id}.txt",
        make_yolo_text,
        extra_files=make_data_yaml("../train/images", "../valid/images", CLASS_NAMES),
    ),
    "labelme": Layout("{split}/{id}", "{split}/{id}.json", make_labelme_json),
    "cvat": Layout("{split}/images/{id}", "{split}/annotations.xml", make_cvat_xml),
    "label studio": Layout("media/{id}", "project-3-{split}.json", make_label_studio_json),
    "csv": Layout("images/{split}/{id}", "{split}_labels.csv", make_csv_text),
    "flat labelme": Layout("{id}", "{id}.json", make_labelme_json),
    "flat cvat": Layout("images/{id}", "annotations.xml", make_cvat_xml),
    "flat label studio": Layout("{id}", "export.json", make_label_studio_json),
    "flat csv": Layout("{id}", "boxes.csv", make_csv_text),
    "flat xml": Layout("{id}", "{id}.xml", make_voc_xml),
    "flat yolo": Layout("{id}", "{id}.txt", make_yolo_text, extra_files=CLASS_LIST_FILES),
    "flat coco": Layout("images/{id}", "result.json", make_coco_json),
}


def write_dataset(root, layout):
    image, annotation, make_content, split_list, extra_files = DATASET_LAYOUTS[layout]
    groups = {"all": list(OBJECTS_BY_IMAGE)} if layout.startswith("flat") else IMAGES_BY_SPLIT
    for split, image_ids in groups.items():
        placeholders = {
            "split": split,
            "Split": split.title(),
            "valid": split.replace("val", "valid"),
        }
        for image_id in image_ids:
            write_image(
                root / (image.format(id=image_id, **placeholders) + ".png"),
                100 + [*OBJECTS_BY_IMAGE].index(image_id),
            )
            content = make_content(
                OBJECTS_BY_IMAGE[image_id] if "{id}" in annotation else image_ids
            )
            write_file(root / annotation.format(id=image_id, **placeholders), content)
        if split_list:
            line = "data/obj/{}.png\n" if make_content is make_yolo_text else "{}\n"
            write_file(
                root / split_list.format(**placeholders), "".join(map(line.format, image_ids))
            )
    for name, content in (extra_files or {}).items():
        write_file(root / name, content)
    return root


def summarize_annotations(annotations):
    return {
        annotation.id: list(
            zip(annotation.labels, map(tuple, annotation.boxes.tolist()), strict=True)
        )
        for annotation in annotations
    }
