"""Pascal VOC as LabelImg saves it: corners in pixels, counted from the image's edge."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from weedet_mm.data.formats.common import (
    RawAnnotations,
    RawBox,
    decode_text,
    format_number,
    parse_number,
    read_bytes,
)
from weedet_mm.data.formats.geometry import compute_rotated_box
from weedet_mm.data.formats.pseudo_labels import MARKER_KEY, compute_box_checksum
from weedet_mm.data.issues import AnnotationParseError
from weedet_mm.data.structures import ImageRecord
from weedet_mm.utils.text import normalize_name

CORNERS = ("xmin", "ymin", "xmax", "ymax")
LEGACY_DECLARATION = re.compile(rb"\s*<\?xml[^>]*encoding\s*=\s*['\"](?!utf)", re.IGNORECASE)


def read_voc(path: Path, encoding: str | None = None) -> RawAnnotations | None:
    """Parse the Pascal VOC file at `path`, or return None if it is other XML."""
    root, line_offset = _parse_xml(read_bytes(path), encoding)
    if root.tag == "annotations":
        raise AnnotationParseError("CVAT's own XML is not read; export as COCO, Pascal VOC or YOLO")
    if root.tag != "annotation":
        return None
    labels = RawAnnotations(path, size=(_read_length(root, "width"), _read_length(root, "height")))
    for entry in root.iter("object"):
        name, line = normalize_name(entry.findtext("name", "")), entry.sourceline + line_offset
        if not name:
            raise AnnotationParseError("an object has no name", line)
        degrees = _read_rotation(entry, line)
        boxes = [_read_box(box, name, degrees, line) for box in entry.findall("bndbox") if len(box)]
        labels.boxes += boxes
        if not boxes:
            labels.boxless.append((f"the object {name}", line))
    if MARKER_KEY in root.attrib:
        labels.has_pseudo_labels = root.get(MARKER_KEY) == compute_box_checksum(labels.boxes)
    return labels


def _parse_xml(data: bytes, encoding: str | None) -> tuple[Any, int]:
    """Return the root, with local lower-case tags, and the number of blank lines before it."""
    from lxml import etree  # the robot's package only writes XML

    is_declared = LEGACY_DECLARATION.match(data)
    if not is_declared:
        data = decode_text(data, encoding).encode(errors="replace")
    if not (body := data.lstrip()):
        raise AnnotationParseError("the file is empty")
    line_offset = data.count(b"\n", 0, len(data) - len(body))
    parser = etree.XMLParser(
        encoding=None if is_declared else "utf-8",
        resolve_entities=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    try:
        root = etree.fromstring(body, parser)
    except etree.XMLSyntaxError as error:
        cause = error.msg.rpartition(", line ")[0].strip() or error.msg
        raise AnnotationParseError(f"not valid XML: {cause}", error.lineno + line_offset) from error
    definitions = root.getroottree().docinfo.internalDTD
    if (definitions is not None and definitions.entities()) or [*root.iter(etree.Entity)]:
        raise AnnotationParseError("XML entities are not allowed")
    for element in root.iter():
        if (tag := element.tag.rpartition("}")[2].rpartition(":")[2].lower()) != element.tag:
            element.tag = tag
    return root, line_offset


def _read_box(box: Any, name: str, degrees: float, line: int) -> RawBox:
    values = [box.findtext(corner, "").strip() for corner in CORNERS]
    try:
        corners = tuple(map(parse_number, values))
        corners = compute_rotated_box(corners, degrees) if degrees else corners
    except ValueError as error:
        raise AnnotationParseError(f"bndbox needs four numbers, and has {values}", line) from error
    return RawBox(name, corners, line, is_rotated=bool(degrees))


def _read_rotation(entry: Any, line: int) -> float:
    """Return CVAT's `rotation` attribute, in degrees."""
    for attribute in entry.findall("attributes/attribute"):
        if attribute.findtext("name", "").strip() == "rotation":
            value = attribute.findtext("value", "").strip()
            try:
                return parse_number(value or 0)
            except ValueError as error:
                message = f"rotation must be a number, got {value!r}"
                raise AnnotationParseError(message, line) from error
    return 0


def _read_length(root: Any, name: str) -> float:
    try:
        return parse_number(root.findtext(f"size/{name}", ""))
    except ValueError:
        return 0


def format_voc(image: ImageRecord, file_name: str, classes: Sequence[str]) -> str:
    """Return the Pascal VOC XML of `image`."""

    def add_children(parent: Element, **children: object) -> Element:
        for tag, value in children.items():
            SubElement(parent, tag).text = str(value)
        return parent

    root = add_children(Element("annotation"), filename=file_name)
    add_children(SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
    written_boxes = []
    for box, label in zip(image.boxes, image.labels, strict=True):
        entry = add_children(SubElement(root, "object"), name=classes[label], difficult=0)
        corners = [format_number(value, 3) for value in box]
        written_boxes.append(RawBox(classes[label], tuple(map(float, corners))))
        add_children(SubElement(entry, "bndbox"), **dict(zip(CORNERS, corners, strict=True)))
    if image.has_pseudo_labels:
        root.set(MARKER_KEY, compute_box_checksum(written_boxes))
    indent(root)
    return tostring(root, encoding="unicode") + "\n"
