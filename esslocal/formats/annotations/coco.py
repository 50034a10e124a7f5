"""Reading COCO JSON datasets. A `bbox` is `[left, top, width, height]`, 0-based."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from esslocal.formats.annotations.class_names import normalize_label
from esslocal.formats.annotations.coco_masks import compute_bounding_box
from esslocal.formats.annotations.image_matching import Source
from esslocal.formats.annotations.listings import ImageRecord, build_source, infer_file_splits
from esslocal.formats.annotations.records import RawAnnotation, RawObject, xywh_to_corners
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_standalone_files, get_basename
from esslocal.utils.text_io import read_bytes, read_json
from esslocal.utils.types import Size

_OTHER_TASK_PREFIXES = ("captions", "person_keypoints", "stuff", "panoptic", "labels_")


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        self.file_name = self.file_name.strip()


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | None = None  # CVAT's extension: degrees about the centre of `bbox`.


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, ...] | None = None
    area: float | str | bool | list[object] | dict[str, object] | None = None
    iscrowd: bool | float | None = False
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    attributes: _Attributes | list[object] | str | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _CocoFile(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] | None = None


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the COCO files among `files`, or None if there are none."""
    coco_files = [file for file in filter_standalone_files(files, "json") if _is_coco(root / file)]
    if not any(get_basename(file).startswith("instances") for file in coco_files):
        return from_files(root, files, coco_files) if coco_files else None
    skipped = [file for file in coco_files if get_basename(file).startswith(_OTHER_TASK_PREFIXES)]
    source = from_files(root, files, [file for file in coco_files if file not in skipped])
    return replace(source, skipped_files=dict.fromkeys(skipped, "as COCO files of another task"))


def _is_coco(path: Path) -> bool:
    if path.name.startswith("instances"):
        return True
    content = read_bytes(path, limits.MAX_JSON_BYTES)
    return b'"images"' in content and b'"file_name"' in content and not content.startswith(b"[")


def from_files(root: Path, files: list[str], coco_files: list[str]) -> Source:
    """Read the dataset in `coco_files`, whose images are among `files`."""
    records_by_file = {}
    category_ids: dict[str | None, dict[str, int]] = {}
    for file, split in infer_file_splits(coco_files).items():
        content = read_json(root / file, _CocoFile, "a COCO dataset")
        records_by_file[file] = _parse_records(root / file, content)
        file_ids = {normalize_label(category.name): category.id for category in content.categories}
        category_ids[split] = max(category_ids.get(split, {}), file_ids, key=len)
    source = build_source("COCO JSON", root, files, records_by_file)
    return replace(source, category_ids=category_ids)


def _parse_records(path: Path, content: _CocoFile) -> list[ImageRecord]:
    for key, values in (
        ("image id", [str(image.id) for image in content.images]),
        ("category id", [str(category.id) for category in content.categories]),
    ):
        if duplicates := [value for value, count in Counter(values).items() if count > 1]:
            raise InputError(f"{path}: {key} {duplicates[0]!r} is listed twice; list it once")

    class_names = {category.id: category.name for category in content.categories}
    objects: dict[str, list[RawObject]] = {str(image.id): [] for image in content.images}
    sizes = {str(image.id): (image.width or 0, image.height or 0) for image in content.images}
    areas: dict[str, list[float]] = defaultdict(list)
    skipped_shapes: dict[str, list[str]] = {}
    for index, annotation in enumerate(content.annotations or ()):
        image_id = str(annotation.image_id)
        if image_id not in objects or annotation.category_id not in class_names:
            raise InputError(
                f"{path}, annotations[{index}]: image {annotation.image_id!r} or category "
                f"{annotation.category_id} is not listed; list it or remove the annotation"
            )
        if annotation.bbox and len(annotation.bbox) != 4:
            raise InputError(f"{path}, annotations[{index}].bbox: write left, top, width, height")
        label = class_names[annotation.category_id]
        try:
            raw_object = _parse_object(annotation, label, sizes[image_id])
        except ValueError as error:
            raise InputError(
                f"{path}, annotations[{index}].segmentation: {error}; correct it, or add a bbox"
            ) from None
        if raw_object:
            objects[image_id].append(raw_object)
            areas[image_id].append(_parse_area(annotation))
        else:
            description = f"annotations[{index}], {label!r}, has no bbox"
            skipped_shapes.setdefault(image_id, []).append(description)

    def get_annotation(image: _Image) -> RawAnnotation | None:
        if content.annotations is None:
            return None
        image_id = str(image.id)
        return RawAnnotation(
            objects[image_id],
            sizes[image_id],
            skipped_shapes=skipped_shapes.get(image_id, ()),
            areas=areas.get(image_id, ()),
        )

    return [
        ImageRecord(image.file_name, get_annotation(image), image.id) for image in content.images
    ]


def _parse_object(annotation: _Annotation, label: str, image_size: Size) -> RawObject | None:
    bbox, crowd = annotation.bbox, bool(annotation.iscrowd)
    if bbox and any(bbox):
        degrees = getattr(annotation.attributes, "rotation", 0) or 0
        return RawObject(label, xywh_to_corners(bbox), False, crowd, degrees)
    # A `bbox` of four zeros is kept, so that `check` reports it as a box with no area.
    corners = compute_bounding_box(annotation.segmentation, image_size) or bbox
    return RawObject(label, corners, crowd=crowd) if corners else None


def _parse_area(annotation: _Annotation) -> float:
    """Return `area`, or NaN if it is absent or a converter's placeholder, such as 0 or `[]`."""
    with suppress(ValueError):
        if isinstance(annotation.area, float | str) and (area := float(annotation.area)) > 0:
            return area
    return math.nan
