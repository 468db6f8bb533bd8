"""COCO JSON, including Roboflow's and WeedCOCO's conventions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weedet_mm.data.class_mapping import parse_role
from weedet_mm.data.formats.common import (
    MAX_LIST_MB,
    RawAnnotations,
    RawBox,
    decode_lossily,
    decode_text,
    parse_json,
    parse_number,
    read_bytes,
)
from weedet_mm.data.formats.geometry import (
    Corners,
    compute_mask_box,
    compute_polygon_box,
    compute_rotated_box,
)
from weedet_mm.data.formats.pseudo_labels import MARKER_KEY, compute_box_checksum
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.options import ROLES, ReadOptions
from weedet_mm.data.structures import ImageRecord
from weedet_mm.utils.text import normalize_name

ROBOFLOW_FILE_NAME = "_annotations.coco.json"
WEEDCOCO_NONE = re.compile(r"none\s*([:(].*)?", re.IGNORECASE)


@dataclass
class CocoFile:
    """The unvalidated content of a COCO file."""

    category_ids: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    images: list[RawAnnotations] = field(default_factory=list)
    incomplete_images: list[RawAnnotations] = field(default_factory=list)  # some have no box
    ambiguity: str | None = None  # why an image with no annotations may not be background


def read_coco(path: Path, options: ReadOptions, issues: list[DataIssue]) -> CocoFile | None:
    """Parse the COCO file at `path`, or return None if it is other JSON."""
    data = read_bytes(path, MAX_LIST_MB)
    # A malformed file with such a name is reported, instead of being ignored as unrelated.
    is_named = re.search("(?<![a-z])(annotations|coco|train|val|valid|test)(?![a-z])", path.stem)
    if not is_named and not re.search(r'"(images|annotations)"\s*:\s*\[', decode_lossily(data)):
        return None
    text = decode_text(data, options.encoding)
    del data
    content = parse_json(text)
    del text
    if not isinstance(content, dict) or not {"annotations", "categories"} & content.keys():
        return None
    try:
        return _parse_content(content, path, options.iscrowd != "object", issues)
    except KeyError as error:
        raise AnnotationParseError(f"not valid COCO: an entry has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise AnnotationParseError(f"not valid COCO: {error}") from error


def _parse_content(
    content: dict[str, Any], path: Path, has_crowds: bool, issues: list[DataIssue]
) -> CocoFile:
    annotations = content.get("annotations") or []
    coco = CocoFile()
    used_ids = {_normalize_id(annotation["category_id"]) for annotation in annotations}
    names = _read_categories(content, used_ids, path.name == ROBOFLOW_FILE_NAME, coco)
    entries = _index_by_id(content["images"], "images")
    images = {
        key: RawAnnotations(
            path,
            size=(parse_number(image.get("width") or 0), parse_number(image.get("height") or 0)),
            name=str(image["file_name"]).strip(),
            id=image["id"],
        )
        for key, image in entries.items()
    }
    incomplete_ids = set()
    if content.get("annotations") is None:  # an image list, such as COCO's image_info files
        coco.ambiguity = f"{path} has no `annotations`"
    for annotation in annotations:
        image_id, category_id = (
            _normalize_id(annotation["image_id"]),
            _normalize_id(annotation["category_id"]),
        )
        location = f"annotation {annotation.get('id')}"
        if image_id not in images:
            coco.ambiguity = f"{path} has annotations of no listed image, which may belong to it"
            issues.append(DataIssue("orphan_labels", path, f"{location} is of no listed image"))
        elif category_id not in names:
            message = f"{location} has unlisted category {category_id}"
            issues.append(DataIssue("unknown_class", path, message))
        elif name := names[category_id]:
            if box := _read_box(annotation, name, images[image_id], location):
                box.crowd &= has_crowds
                images[image_id].boxes.append(box)
            else:
                incomplete_ids.add(image_id)
                message = f"{location} has no box, so {images[image_id].name} is left out"
                issues.append(DataIssue("no_box", path, message))
    for key, labels in images.items():
        if marker := entries[key].get(MARKER_KEY):
            labels.has_pseudo_labels = marker == compute_box_checksum(labels.boxes)
        (coco.incomplete_images if key in incomplete_ids else coco.images).append(labels)
    return coco


def _read_categories(
    content: dict, used_ids: set[str], is_roboflow: bool, coco: CocoFile
) -> dict[str, str | None]:
    """Return the class names by id. WeedCOCO's `none` marks a background image, and gets None."""
    categories = _index_by_id(content["categories"], "categories")
    parents = {category.get("supercategory") for category in categories.values()}
    # Roboflow makes the project's name the supercategory of every class, so it is not a role.
    roots = {
        key: category["name"]
        for key, category in categories.items()
        if category.get("supercategory") == "none" and category["name"] in parents
    }
    names: dict[str, str | None] = {}
    for key, category in categories.items():
        name, parent = normalize_name(category["name"]), category.get("supercategory")
        is_none = "agcontexts" in content and WEEDCOCO_NONE.fullmatch(name)
        if is_none or (key in roots and key not in used_ids):
            names[key] = None
            continue
        if not name or category["name"] is None:
            raise AnnotationParseError(f"category {key} has no name")
        names[key] = name
        coco.category_ids.setdefault(name, category["id"])
        if is_roboflow or parent in roots.values() or parse_role(name):
            parent = None
        if (role := str(category.get("role") or parent).lower()) in ROLES:
            coco.roles[name] = role
    return names


def _normalize_id(id: object) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    return str(id).strip().removesuffix(".0")


def _index_by_id(entries: list[dict], section: str) -> dict[str, dict]:
    entries_by_id: dict[str, dict] = {}
    for entry in entries:
        if entries_by_id.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise AnnotationParseError(f"two {section} have the id {entry['id']}")
    return entries_by_id


def _read_box(
    annotation: dict[str, Any], name: str, image: RawAnnotations, location: str
) -> RawBox | None:
    segmentation, attributes = annotation.get("segmentation"), annotation.get("attributes")
    try:
        corners: Corners | None = None
        degrees = 0.0
        if annotation.get("bbox"):
            x, y, width, height = map(parse_number, annotation["bbox"])
            corners = x, y, x + width, y + height
        if segmentation and not any(corners or ()):  # some tools write a bbox of zeros
            corners = _compute_segmentation_box(segmentation, image) or corners
        # CVAT stores a rotated box unrotated. The bbox of a segmentation already encloses it.
        elif corners and not segmentation and isinstance(attributes, dict):
            degrees = parse_number(attributes.get("rotation") or 0)
            corners = compute_rotated_box(corners, degrees) if degrees else corners
    except (KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        message = f"{location} needs a bbox of four numbers, a polygon or a mask ({error})"
        raise AnnotationParseError(message) from error
    if corners is None:
        return None
    return RawBox(
        name,
        corners,
        annotation=annotation.get("id"),
        crowd=annotation.get("iscrowd") in (1, "1"),
        is_cvat_mask=isinstance(segmentation, dict) and isinstance(attributes, dict),
        is_rotated=bool(degrees),
    )


def _compute_segmentation_box(segmentation: Any, image: RawAnnotations) -> Corners | None:
    if isinstance(segmentation, dict):
        height, width = segmentation["size"]
        if image.size and all(image.size) and image.size != (width, height):
            raise ValueError(f"the mask is {width}x{height}, which is not the size of {image.name}")
        return compute_mask_box(segmentation)
    coordinates = [parse_number(value) for polygon in segmentation for value in polygon]
    return compute_polygon_box(coordinates) if coordinates else None


def build_coco_dict(
    entries: Iterable[tuple[str, ImageRecord]], classes: Sequence[str], roles: dict[str, str]
) -> dict[str, Any]:
    """Return the content of a COCO file. `entries` pairs each `file_name` with its image."""
    images, annotations = [], []  # type: list[dict], list[dict]
    for id, (name, image) in enumerate(entries, 1):
        images.append(dict(id=id, file_name=name, width=image.size[0], height=image.size[1]))
        rows = zip(image.boxes.tolist(), image.labels.tolist(), image.crowd.tolist(), strict=True)
        written_boxes = []
        for (x1, y1, x2, y2), label, crowd in rows:
            x, y, width, height = box = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
            written_boxes.append(RawBox(classes[label], (x, y, x + width, y + height)))
            ids = dict(id=len(annotations) + 1, image_id=id, category_id=label + 1)
            annotations.append(dict(ids, bbox=box, area=width * height, iscrowd=int(crowd)))
        if image.has_pseudo_labels:
            images[-1][MARKER_KEY] = compute_box_checksum(written_boxes)
    categories = [
        dict(id=id, name=name, supercategory=roles.get(name, ""))
        for id, name in enumerate(classes, 1)
    ]
    for category, name in zip(categories, classes, strict=True):
        if name in roles and parse_role(name) not in (None, roles[name]):
            category["role"] = roles[name]  # unlike a supercategory, this overrides the name
    return dict(info={}, images=images, annotations=annotations, categories=categories)
