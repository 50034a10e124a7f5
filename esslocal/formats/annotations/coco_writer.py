"""Writing COCO JSON datasets. A `bbox` is `[left, top, width, height]`, 0-based."""

import json
from collections.abc import Iterable, Mapping

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.listings import CopiedImages, ImageDetections
from esslocal.formats.annotations.records import JsonObject
from esslocal.utils.text_io import read_json


def format_dataset(
    records: Iterable[tuple[int | str, ImageDetections]],
    category_ids: Mapping[str, int],
    copied: CopiedImages | None = None,
) -> bytes:
    """Return a dataset of the `copied` images and of each (image id, detections) in `records`.

    A detection's annotation has a `score`. A duplicate image id is replaced by an unused one.
    """
    categories = {
        casefold_label(name): {"id": category_id, "name": name, "supercategory": ""}
        for name, category_id in category_ids.items()
    }
    images: dict[str, JsonObject] = {}
    annotations: list[tuple[str, JsonObject]] = []
    for path, excluded_by_name in (copied or {}).items():
        content = read_json(path, JsonObject, "a COCO dataset")
        names = {str(image["id"]): image["file_name"].strip() for image in content["images"]}
        for name, image in zip(names.values(), content["images"], strict=True):
            if name in excluded_by_name:
                images[name] = image
        file_categories = {
            int(category["id"]): category for category in content.get("categories", ())
        }
        for annotation in content.get("annotations") or ():
            name = names[str(annotation["image_id"])]
            category = file_categories[int(annotation["category_id"])]
            key = casefold_label(category["name"])
            if name in excluded_by_name and key not in excluded_by_name[name]:
                if key not in categories:
                    categories[key] = category | {"id": _get_unused_id(categories.values())}
                annotations.append((name, annotation | {"category_id": categories[key]["id"]}))

    for image_id, (name, (width, height), detections, *_) in records:
        images.setdefault(
            name, {"id": image_id, "file_name": name, "width": width, "height": height}
        )
        for label, score, (left, top, right, bottom), _ in detections:
            annotation = {
                "category_id": categories[casefold_label(label)]["id"],
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "iscrowd": 0,
                "segmentation": [],
                "score": score,
            }
            annotations.append((name, annotation))

    used_ids, next_id = set(), _get_unused_id(images.values())
    for image in images.values():
        if str(image["id"]) in used_ids:
            image["id"], next_id = next_id, next_id + 1
        used_ids.add(str(image["id"]))
    dataset = {
        "info": {},
        "licenses": [],
        "categories": [*categories.values()],
        "images": [*images.values()],
        "annotations": [
            annotation | {"id": annotation_id, "image_id": images[name]["id"]}
            for annotation_id, (name, annotation) in enumerate(annotations, 1)
        ],
    }
    return json.dumps(dataset).encode() + b"\n"


def _get_unused_id(items: Iterable[JsonObject]) -> int:
    return max((int(item["id"]) for item in items if str(item["id"]).isdecimal()), default=0) + 1
