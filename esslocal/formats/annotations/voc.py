"""VOC XML, as in VOC2007 to VOC2012 and as labelImg writes it. Boxes are 1-based and inclusive."""

import math
import re
from pathlib import Path

from lxml import etree

from esslocal.boxes import Detections
from esslocal.formats.annotations.image_matching import Source, match_annotations_to_images
from esslocal.formats.annotations.records import RawAnnotation, RawObject
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_by_suffix
from esslocal.utils.text_io import read_bytes
from esslocal.utils.types import Size

_ROOT_TAG_PATTERN = re.compile(rb"(?i)<(\w+:)?annotation[\s>/]")
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_FLAG_VALUES = {
    "": False,
    "0": False,
    "false": False,
    "unspecified": False,
    "1": True,
    "true": True,
}
_XML_PARSER = etree.XMLParser(
    resolve_entities=False, remove_comments=True, remove_pis=True, remove_blank_text=True
)

Element = etree._Element


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the VOC XML files among `files`, or None if there are none."""
    all_entries = match_annotations_to_images(
        root, filter_by_suffix(files, "xml"), files, lambda file: read_xml(root / file).image_name
    )
    in_voc_layout = {
        entry for entry in all_entries if (entry.file or "").lower().startswith("annotations/")
    }
    skipped_files = {}
    for entry in all_entries:
        if entry.file and not entry.image and entry not in in_voc_layout:
            if not _ROOT_TAG_PATTERN.search(read_bytes(root / entry.file, limits.MAX_JSON_BYTES)):
                skipped_files[entry.file] = "as XML files that hold no VOC annotation"
            elif in_voc_layout:
                skipped_files[entry.file] = "as they are outside Annotations/ and have no image"
    entries = [entry for entry in all_entries if entry.file not in skipped_files]
    if not any(entry.file for entry in entries):
        return None
    return Source(
        "VOC XML" if in_voc_layout else "XML beside images",
        root,
        files,
        entries,
        lambda entry: read_xml(root / str(entry.file)),
        skipped_files=skipped_files,
    )


def parse_xml(path: Path, max_bytes: int) -> Element:
    """Return the root element of a file of at most `max_bytes`. A DTD raises `InputError`."""
    try:
        root = etree.fromstring(read_bytes(path, max_bytes), _XML_PARSER)
    except etree.XMLSyntaxError as error:
        cause = " ".join(str(error.msg).split())
        raise InputError(
            f"{path}: not well-formed XML ({cause}); repair it, and save it as UTF-8 "
            "or declare its encoding"
        ) from None
    if root.getroottree().docinfo.internalDTD is not None:
        raise InputError(f"{path}: XML entities and <!DOCTYPE> are not allowed; remove them")
    return root


def read_xml(path: Path) -> RawAnnotation:
    """Read one annotation file. The `<part>` elements of an object are ignored."""
    root = parse_xml(path, limits.MAX_ANNOTATION_BYTES)
    if _get_tag(root) != "annotation":
        raise InputError(f"{path}: not a VOC <annotation>; move it out of the dataset")

    children = _get_children(root)
    size = _get_children(children.get("size"))
    width, height = (
        int(_parse_number(path, root, size, tag)) if _get_text(size, tag) else 0
        for tag in ("width", "height")
    )
    return RawAnnotation(
        [_parse_object(path, element) for element in find_objects(root)],
        (width, height),
        one_based=True,
        image_name=_get_text(children, "filename"),
        collection=_get_text(children, "folder"),
    )


def find_objects(root: Element) -> list[Element]:
    """Return the `<object>` elements of an annotation, in document order."""
    return list(root.iter("{*}object", "{*}Object", "{*}OBJECT"))


def _parse_object(path: Path, element: Element) -> RawObject:
    children = _get_children(element)
    label, box = _get_text(children, "name"), _get_children(children.get("bndbox"))
    if len(children) < len(element) and (tag := _find_repeated_tag(element, "name", "bndbox")):
        raise InputError(
            f"{path}, line {element.sourceline}: an <object> has more than one <{tag}>; "
            "use a separate <object> for each box"
        )
    difficult = _FLAG_VALUES.get(_get_text(children, "difficult").lower())
    if difficult is None:
        raise InputError(f"{path}, line {element.sourceline}: write <difficult> as 0 or 1")
    if not box and (rotated_box := _get_children(children.get("robndbox"))):  # From roLabelImg.
        x, y, width, height, radians = (
            _parse_number(path, element, rotated_box, tag) for tag in _ROTATED_BOX_TAGS
        )
        corners = [x - width / 2 + 1, y - height / 2 + 1, x + width / 2, y + height / 2]
        return RawObject(label, corners, difficult, rotation_degrees=math.degrees(radians))
    degrees = 0.0
    for attribute in map(_get_children, children.get("attributes", ())):  # From CVAT.
        if _get_text(attribute, "name") == "rotation":
            degrees = _parse_number(path, element, attribute, "value")
    corners = [_parse_number(path, element, box, tag) for tag in _CORNER_TAGS]
    return RawObject(label, corners, difficult, rotation_degrees=degrees)


def _find_repeated_tag(element: Element, *tags: str) -> str | None:
    child_tags = [_get_tag(child) for child in element]
    return next((tag for tag in tags if child_tags.count(tag) > 1), None)


def _get_tag(element: Element) -> str:
    """Return the element's tag in lower case, without its namespace."""
    return element.tag.rpartition("}")[2].lower()


def _get_children(element: Element | None) -> dict[str, Element]:
    return {} if element is None else {_get_tag(child): child for child in element}


def _get_text(children: dict[str, Element], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""


def _parse_number(path: Path, parent: Element, children: dict[str, Element], tag: str) -> float:
    text = _get_text(children, tag)
    try:
        if abs(value := float(text)) <= limits.MAX_COORDINATE:
            return value
    except ValueError:
        pass
    line_number = children.get(tag, parent).sourceline
    cause = f"is {text[:40]!r}" if text else "is missing"
    advice = f"write a number such as 45 or 45.7, up to {limits.MAX_COORDINATE:,}"
    raise InputError(f"{path}, line {line_number}: <{tag}> {cause}; {advice}")


def sanitize_xml_text(value: object) -> str:
    """Return `str(value)` with `?` for each control character or surrogate, which XML forbids."""
    return "".join(
        character if " " <= character < "\ud800" or character > "\udfff" else "?"
        for character in str(value)
    )


def format_xml(image_path: Path, size: Size, detections: Detections) -> bytes:
    """Return one image's annotation file, for labelImg, with a `<score>` in each object."""

    def add_fields(element: Element, **fields: object) -> Element:
        for tag, value in fields.items():
            etree.SubElement(element, tag).text = sanitize_xml_text(value)
        return element

    def add_child(parent: Element, tag: str, **fields: object) -> Element:
        return add_fields(etree.SubElement(parent, tag), **fields)

    root = etree.Element("annotation")
    add_fields(root, folder=image_path.parent.name, filename=image_path.name)
    add_child(root, "size", width=size[0], height=size[1], depth=3)
    for label, score, (left, top, right, bottom), _ in detections:
        element = add_child(root, "object", name=label, score=score, truncated=0, difficult=0)
        add_child(element, "bndbox", xmin=left + 1, ymin=top + 1, xmax=right, ymax=bottom)
    return etree.tostring(root, encoding="utf-8", pretty_print=True)
