"""Writing CVAT XML for images. Coordinates are 0-based pixels."""

from collections.abc import Iterable

from lxml import etree

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.listings import CopiedImages, ImageDetections
from esslocal.formats.annotations.voc import Element, parse_xml, sanitize_xml_text
from esslocal.utils import limits


def format_cvat(
    records: Iterable[ImageDetections], classes: Iterable[str], copied: CopiedImages
) -> bytes:
    """Return a "CVAT for images" file with the `copied` images and the boxes of `records`.

    CVAT matches an image by its name and, failing that, uses its id as a frame index. The ids are
    negative, so that an unknown name is an error instead of matching another image's frame.
    """
    images: dict[str, Element] = {}
    for path, excluded_by_name in copied.items():
        for image in parse_xml(path, limits.MAX_JSON_BYTES).iterfind("image"):
            if (name := image.get("name", "")) in excluded_by_name:
                image[:] = [
                    shape
                    for shape in image
                    if casefold_label(shape.get("label", "")) not in excluded_by_name[name]
                ]
                images[name] = image
    for record in records:
        if record.name not in images:
            fields = {"name": record.name, "width": record.size[0], "height": record.size[1]}
            fields |= {"subset": record.split} if record.split else {}
            attributes = {key: sanitize_xml_text(value) for key, value in fields.items()}
            images[record.name] = etree.Element("image", {"id": ""} | attributes)
        for label, _, box, _ in record.detections:
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True))
            attributes = {"label": label, "occluded": "0", **corners, "z_order": "0"}
            etree.SubElement(images[record.name], "box", attributes)

    root = etree.Element("annotations")
    etree.SubElement(root, "version").text = "1.1"
    labels = etree.SubElement(etree.SubElement(etree.SubElement(root, "meta"), "task"), "labels")
    used_labels = [shape.get("label", "") for image in images.values() for shape in image]
    for label in dict.fromkeys([*classes, *used_labels]):
        etree.SubElement(etree.SubElement(labels, "label"), "name").text = label
    for number, name in enumerate(sorted(images), 1):
        images[name].set("id", str(-number))
        root.append(images[name])
    return etree.tostring(root, encoding="utf-8", xml_declaration=True, pretty_print=True)
