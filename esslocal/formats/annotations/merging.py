"""Replacing the objects of some classes in one image's annotation file, keeping all else."""

import json
from collections.abc import Container
from pathlib import Path

from lxml import etree

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.records import JsonObject, RawAnnotation
from esslocal.formats.annotations.voc import find_objects, parse_xml
from esslocal.utils import limits
from esslocal.utils.text_io import read_json, read_text


def merge_objects(
    format_name: str, path: Path, raw: RawAnnotation, classes: Container[str], addition: bytes
) -> bytes:
    """Return the content of `path` with the objects of `classes` replaced by those of `addition`.

    Parameters
    ----------
    format_name
        `voc`, `yolo` or `labelme`.
    raw
        The annotation read from `path`.
    classes
        Case-folded class names.
    addition
        The content of another file in the same format.
    """
    is_replaced = [casefold_label(raw_object.label) in classes for raw_object in raw.objects]
    if format_name == "yolo":
        text = read_text(path, limits.MAX_ANNOTATION_BYTES)
        lines = [line for line in text.splitlines() if line.strip()]
        kept = [line for line, skip in zip(lines, is_replaced, strict=True) if not skip]
        newline = "\r\n" if "\r\n" in text else "\n"
        return "".join(line + newline for line in kept + addition.decode().splitlines()).encode()
    if format_name == "voc":
        root = parse_xml(path, limits.MAX_ANNOTATION_BYTES)
        for element, skip in zip(find_objects(root), is_replaced, strict=True):
            if skip and (parent := element.getparent()) is not None:
                parent.remove(element)
        root.extend(find_objects(etree.fromstring(addition)))
        etree.indent(root)
        return etree.tostring(root, encoding="utf-8", pretty_print=True)
    content = read_json(path, JsonObject, "a labelme file")
    shapes = [shape for shape in content["shapes"] if casefold_label(shape["label"]) not in classes]
    content["shapes"] = shapes + json.loads(addition)["shapes"]
    return json.dumps(content, indent=2).encode() + b"\n"
