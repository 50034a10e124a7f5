"""Writes any boxes in each label format, without the package's own writers."""

import csv
import io
import json
from functools import partial
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from tests.formats.samples import (
    CLASS_NAMES,
    IMAGE_SIZE,
    make_label_studio_region,
    make_labelme_json,
    make_pascal_text,
    make_voc_xml,
    make_yolo_text,
    write_file,
)

WIDTH, HEIGHT = IMAGE_SIZE


def make_yolo_polygons(objects):
    return "".join(
        f"{CLASS_NAMES.index(label)} "
        + " ".join(
            f"{x / WIDTH:.6f} {y / HEIGHT:.6f}"
            for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))
        )
        + "\n"
        for label, (left, top, right, bottom) in objects
    )


def make_yolo_poses(objects):
    lines = make_yolo_text(objects).splitlines()
    return "".join(f"{line} {' '.join(line.split()[1:3])} 2 0 0 0\n" for line in lines)


def make_coco(objects_by_name):
    images = [
        {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT}
        for index, name in enumerate(objects_by_name)
    ]
    annotations = [
        {"image_id": index, "category_id": CLASS_NAMES.index(label)}
        | {"bbox": [left, top, right - left, bottom - top]}
        for index, objects in enumerate(objects_by_name.values())
        for label, (left, top, right, bottom) in objects
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def make_cvat(objects_by_name):
    format_box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format
    images = "".join(
        f"<image name={quoteattr(name)}>"
        + "".join(format_box(label, *box) for label, box in objects)
        + "</image>"
        for name, objects in objects_by_name.items()
    )
    return f"<annotations>{images}</annotations>"


def make_label_studio(objects_by_name):
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d={quote(name)}"},
            "predictions": [],
            "annotations": [
                {"result": [make_label_studio_region(label, *box) for label, box in objects]}
            ],
        }
        for name, objects in objects_by_name.items()
    ]
    return json.dumps(tasks)


def list_minimal_tasks(objects_by_name):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return [
        {
            "image": f"s3://bucket/{quote(name)}",
            "tag": [
                make_label_studio_region(label, *box)["value"] | size for label, box in objects
            ],
            "annotator": 1,
            "annotation_id": number,
            "lead_time": 2.5,
        }
        for number, (name, objects) in enumerate(objects_by_name.items(), 1)
    ]


def format_table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def make_label_studio_table(objects_by_name, delimiter):
    tasks = [
        task | {"tag": json.dumps(task["tag"])} for task in list_minimal_tasks(objects_by_name)
    ]
    return format_table([tasks[0], *(task.values() for task in tasks)], delimiter)


def make_csv(objects_by_name):
    rows = [
        [name, label, *box]
        for name, objects in objects_by_name.items()
        for label, box in objects or [("", [""] * 4)]
    ]
    return format_table([["filename", "class", "xmin", "ymin", "xmax", "ymax"], *rows])


PER_IMAGE_WRITERS = {
    "voc": ("xml", make_voc_xml),
    "pascal": ("txt", make_pascal_text),
    "labelme": ("json", make_labelme_json),
    "yolo": ("txt", make_yolo_text),
    "yolo polygons": ("txt", make_yolo_polygons),
    "yolo poses": ("txt", make_yolo_poses),
}
MULTI_IMAGE_WRITERS = {
    "coco": ("json", make_coco),
    "cvat": ("xml", make_cvat),
    "csv": ("csv", make_csv),
    "label studio": ("json", make_label_studio),
    "label studio min": ("json", lambda objects: json.dumps(list_minimal_tasks(objects))),
    "label studio csv": ("csv", partial(make_label_studio_table, delimiter=",")),
    "label studio tsv": ("tsv", partial(make_label_studio_table, delimiter="\t")),
}
LABEL_FORMATS = [*PER_IMAGE_WRITERS, *MULTI_IMAGE_WRITERS]


def write_labels(root, format_name, objects_by_name):
    """Write the (label, box) objects of each image name under `root`, but not the images."""
    if format_name in MULTI_IMAGE_WRITERS:
        suffix, make_content = MULTI_IMAGE_WRITERS[format_name]
        write_file(root / f"labels.{suffix}", make_content(objects_by_name))
        return
    suffix, make_content = PER_IMAGE_WRITERS[format_name]
    if format_name.startswith("yolo"):
        write_file(root / "classes.txt", "\n".join(CLASS_NAMES))
    for name, objects in objects_by_name.items():
        write_file((root / "annotations" / name).with_suffix(f".{suffix}"), make_content(objects))
