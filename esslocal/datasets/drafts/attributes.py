"""Reads the attributes that a person can set without moving a box, such as `occluded`.

A draft is written with no attributes, and a labelling tool that saves it again adds the default
value of each. So any other value is an edit.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.voc import Element, find_objects, parse_xml
from esslocal.utils import limits
from esslocal.utils.text_io import read_json

_EMPTY_VALUES = {"", "0", "0.0", "false", "none", "unspecified", "__undefined__", "[]", "{}"}
_STANDARD_NAMES = {"difficult", "truncated", "occluded", "iscrowd", "pose", "group_id"}
"""Attributes whose default is empty in every tool."""
_GENERATED_NAMES = {"score", "track_id", "keyframe"}
"""Attributes that a tool fills in by itself."""


class Attribute(NamedTuple):
    """A value that differs from its attribute's default, or whose default is unknown."""

    label: str | None
    """The case-folded class of its object; None for an attribute of the whole image."""
    name: str
    value: str
    is_edit: bool
    """False if the file does not state the default, so that a tool may have added the value."""


def read_attributes(path: Path, format_name: str) -> dict[str, list[Attribute]]:
    """Return the attributes in `path` by listed image name, which is "" in a per-image file."""
    readers = {"voc": _read_voc, "labelme": _read_labelme, "coco": _read_coco, "cvat": _read_cvat}
    attributes = defaultdict(list)
    for image_name, attribute in readers[format_name](path) if format_name in readers else ():
        attributes[image_name.strip()].append(attribute)
    return attributes


def select_attributes(
    attributes: Iterable[Attribute], classes: Container[str] | None
) -> list[Attribute]:
    """Return the attributes of the objects of `classes`, or all attributes if it is None."""
    return [item for item in attributes if classes is None or item.label in classes]


def _filter_defaults(
    label: str | None, values: Mapping[str, object], defaults: Mapping[str, str] | None = None
) -> Iterator[Attribute]:
    """Yield the non-default `values`. If `defaults` is None, every default is empty."""
    for name, value in values.items():
        text = str(value).strip()
        if defaults and name in defaults:
            is_default, is_edit = text == defaults[name], True
        else:
            is_default = text.lower() in _EMPTY_VALUES
            is_edit = defaults is None or name in _STANDARD_NAMES
        if not (is_default or name in _GENERATED_NAMES):
            yield Attribute(label and casefold_label(label), name, text, is_edit)


def _get_child_texts(element: Element) -> dict[str, str]:
    return {child.tag.rpartition("}")[2].lower(): child.text or "" for child in element}


def _as_mapping(value: object) -> Mapping[str, object]:
    return value if isinstance(value, dict) else {}


def _read_voc(path: Path) -> Iterator[tuple[str, Attribute]]:
    root = parse_xml(path, limits.MAX_ANNOTATION_BYTES)
    if root.get("verified") == "yes":  # labelImg's "Verify Image".
        yield "", Attribute(None, "verified", "yes", True)
    for element in find_objects(root):
        fields = _get_child_texts(element)
        values = {name: text for name, text in fields.items() if name in _STANDARD_NAMES}
        # labelImg drops <score>, adds <pose>, and derives <truncated> from the box.
        if "score" not in fields and "pose" in fields and _is_at_border(root, element):
            values.pop("truncated", None)
        for attribute in map(_get_child_texts, element.iterfind("{*}attributes/*")):
            values[attribute.get("name", "")] = attribute.get("value", "")
        yield from (("", item) for item in _filter_defaults(fields.get("name", ""), values, {}))


def _is_at_border(root: Element, element: Element) -> bool:
    """Return whether the 1-based box of the VOC object `element` reaches the image border."""
    try:
        left, top, right, bottom = (
            float(element.findtext(f"{{*}}bndbox/{{*}}{tag}", ""))
            for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        width, height = (
            float(root.findtext(f"{{*}}size/{{*}}{tag}", "")) for tag in ("width", "height")
        )
    except ValueError:
        return False
    return min(left, top) <= 1 or right >= width or bottom >= height


def _read_labelme(path: Path) -> Iterator[tuple[str, Attribute]]:
    content = read_json(path, dict[str, Any], "a labelme file")
    for label, owner in (None, content), *((shape["label"], shape) for shape in content["shapes"]):
        values = {name: owner.get(name) for name in ("description", *_STANDARD_NAMES)}
        values |= _as_mapping(owner.get("flags"))
        custom_values = _as_mapping(owner.get("attributes"))  # X-AnyLabeling writes them.
        yield from (("", item) for item in _filter_defaults(label, values))
        yield from (("", item) for item in _filter_defaults(label, custom_values, {}))


def _read_coco(path: Path) -> Iterator[tuple[str, Attribute]]:
    content = read_json(path, dict[str, Any], "a COCO dataset")
    image_names = {str(image["id"]): image["file_name"] for image in content["images"]}
    labels = {int(category["id"]): category["name"] for category in content.get("categories", ())}
    for annotation in content.get("annotations") or ():
        values = {name: annotation[name] for name in _STANDARD_NAMES.intersection(annotation)}
        values |= _as_mapping(annotation.get("attributes"))
        for attribute in _filter_defaults(labels[int(annotation["category_id"])], values, {}):
            yield image_names[str(annotation["image_id"])], attribute


def _read_cvat(path: Path) -> Iterator[tuple[str, Attribute]]:
    root = parse_xml(path, limits.MAX_JSON_BYTES)
    defaults_by_label = {
        label.findtext("name"): {
            declaration.findtext("name", ""): default.strip()
            for declaration in label.iterfind("attributes/attribute")
            if (default := declaration.findtext("default_value")) is not None
        }
        for label in root.iterfind("meta//labels/label")
    }
    for image in root.iterfind("image"):
        for shape in image:
            label = shape.get("label", "")
            values = {name: shape.get(name) for name in _STANDARD_NAMES}
            values |= {
                item.get("name", ""): item.text or "" for item in shape.iterfind("attribute")
            }
            for attribute in _filter_defaults(label, values, defaults_by_label.get(label, {})):
                yield image.get("name", ""), attribute
