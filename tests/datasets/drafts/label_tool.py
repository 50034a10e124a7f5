"""A stand-in for a labelling tool, which opens annotation files and saves them in its own style."""

import json
from importlib import import_module
from pathlib import Path

from esslocal.datasets.discovery import ANNOTATION_FORMATS
from esslocal.utils.paths import list_files
from tests.formats import samples
from tests.formats.samples import IMAGE_SIZE, write_file

CLASS_NAMES = ["cat", "dog", "emu"]
FILE_PER_IMAGE = ("voc", "yolo", "labelme")


def get_suffix(format_name):
    return f".{ANNOTATION_FORMATS[format_name][1]}"


def load_files(root, format_name):
    """Return {file name: {image stem: objects}}, regardless of the draft manifest."""
    source = import_module(
        f"esslocal.formats.annotations.{ANNOTATION_FORMATS[format_name][0]}"
    ).find_dataset(root, list_files(root))
    files = {}
    for entry in source.entries if source else ():
        if entry.file:
            raw = source.read(entry)
            annotation = (raw.to_pixels(IMAGE_SIZE) if raw.normalized else raw).to_annotation(
                "", None, ""
            )
            objects = samples.summarize_annotations([annotation])[""]
            files.setdefault(entry.file, {})[Path(entry.path_stem).name] = objects
    return files


def save_file(path, format_name, objects_by_stem, predicted_stems=()):
    """Write integer boxes in reverse order and with no scores, unlike esslocal."""
    images = {
        stem: [(label, tuple(map(int, box))) for label, box in reversed(objects)]
        for stem, objects in objects_by_stem.items()
    }
    if format_name in FILE_PER_IMAGE:
        (objects,) = images.values()
        formatter = {
            "voc": samples.make_voc_xml,
            "yolo": format_yolo,
            "labelme": samples.make_labelme_json,
        }
        return write_file(path, formatter[format_name](objects))
    if format_name == "label-studio":
        return write_file(path, format_tasks(images, predicted_stems))
    return write_file(
        path, {"coco": format_coco, "cvat": format_cvat, "csv": format_csv}[format_name](images)
    )


def format_yolo(objects):
    return "".join(
        f"{CLASS_NAMES.index(label)} {(left + right) / 194:.4f} {(top + bottom) / 122:.4f} "
        f"{(right - left) / 97:.4f} {(bottom - top) / 61:.4f}\r\n"
        for label, (left, top, right, bottom) in objects
    )


def format_coco(images):
    annotations = [
        {
            "image_id": id,
            "category_id": CLASS_NAMES.index(label),
            "bbox": [left, top, right - left, bottom - top],
        }
        for id, objects in enumerate(images.values())
        for label, (left, top, right, bottom) in objects
    ]
    return json.dumps(
        {
            "images": [{"id": id, "file_name": f"{stem}.png"} for id, stem in enumerate(images)],
            "categories": [{"id": id, "name": name} for id, name in enumerate(CLASS_NAMES)],
            "annotations": annotations,
        }
    )


def format_cvat(images):
    format_box = '<box label="{}" xtl="{}.00" ytl="{}.00" xbr="{}.00" ybr="{}.00"/>'.format
    elements = (
        f'<image id="{id}" name="{stem}.png" width="97" height="61">'
        f"{''.join(format_box(label, *box) for label, box in objects)}</image>"
        for id, (stem, objects) in enumerate(images.items())
    )
    return f"<annotations>{''.join(elements)}</annotations>"


def format_csv(images):
    rows = (
        f"{stem}.png,{label},{','.join(map(str, box))}\n"
        for stem, objects in images.items()
        for label, box in objects or [("", [""] * 4)]
    )
    return "filename,class,xmin,ymin,xmax,ymax\n" + "".join(rows)


def format_tasks(images, predicted_stems):
    tasks = []
    for stem, objects in images.items():
        results = [
            {"result": [samples.make_label_studio_region(label, *box) for label, box in objects]}
        ]
        key = "predictions" if stem in predicted_stems else "annotations"
        tasks.append({"data": {"image": f"{stem}.png"}, "predictions": [], key: results})
    return json.dumps(tasks)
