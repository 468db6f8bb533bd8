"""Small datasets, written from templates so that they do not depend on weedet_mm's writers."""

import json
from pathlib import Path

import cv2
import numpy as np

from weedet_mm.data.loading.loader import inspect_dataset

CLASSES = "crop\nweed\n"
BOXES = [("crop", 10, 20, 50, 60), ("weed", 100, 10, 180, 90)]  # in a 200x100 image
YOLO = "0 0.15 0.4 0.2 0.4\n1 0.7 0.5 0.4 0.8\n"


def make_soil_image(seed, width=200, height=100):
    """Return a (height, width, 3) BGR soil texture that is unique to `seed`."""
    rng = np.random.default_rng(seed)
    layers = (
        rng.normal(size=(height // cell_size + 2, width // cell_size + 2, 1))
        for cell_size in (3, 8, 25)
    )
    noise = sum(
        cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers
    )
    return ((1 + 0.15 * noise[..., None]) * (80, 105, 130)).clip(0, 255).astype(np.uint8)


def build_voc(boxes=BOXES, width=200, height=100):
    objects = "".join(
        f"<object>\n<name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>\n{size}\n{objects}</annotation>\n"


def build_coco(*files, boxes=BOXES, classes=("crop", "weed"), **fields):
    annotations = [
        dict(image_id=id, category_id=classes.index(name) + 1, bbox=[x1, y1, x2 - x1, y2 - y1])
        for id in range(len(files))
        for name, x1, y1, x2, y2 in boxes
    ]
    content = dict(
        images=[
            dict(id=id, file_name=name, width=200, height=100) for id, name in enumerate(files)
        ],
        annotations=[dict(entry, id=id) for id, entry in enumerate(annotations, 1)],
        categories=[dict(id=id, name=name) for id, name in enumerate(classes, 1)],
    )
    return json.dumps(content | fields, indent=1, ensure_ascii=False)


def build_labelme(image_path, boxes=BOXES, shapes=()):
    rectangles = [
        dict(label=name, points=[[x1, y1], [x2, y2]], shape_type="rectangle", group_id=None)
        for name, x1, y1, x2, y2 in boxes
    ]
    content = dict(version="5.4.1", flags={}, shapes=[*rectangles, *shapes], imagePath=image_path)
    content |= dict(imageData=None, imageHeight=100, imageWidth=200)
    return json.dumps(content, indent=1, ensure_ascii=False)


def build_yolo_files(directory, *stems, rows=YOLO):
    """Return an image and a label file per stem, in Ultralytics' layout for `directory`."""
    label_directory = directory.replace("images", "labels")
    images = {f"{directory}/{stem}.jpg": None for stem in stems}
    return images | {f"{label_directory}/{stem}.txt": rows for stem in stems}


def write_files(files, root="set"):
    """Write `files`, whose values are text, bytes, an image, or None for a unique soil image."""
    for seed, (name, content) in enumerate(files.items()):
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            content = cv2.imencode(
                path.suffix, make_soil_image(seed) if content is None else content
            )[1]
        path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return Path(root)


def inspect_files(files, options=None):
    return inspect_dataset(write_files(files), options)


def get_boxes(dataset, image):
    rows = zip(image.labels, image.boxes.round(2).tolist(), strict=True)
    return [(dataset.classes[label], *box) for label, box in rows]


def list_issues(dataset):
    return [(issue.kind, issue.file.name, issue.line) for issue in dataset.issues]


def list_errors(dataset):
    errors = [issue for issue in dataset.issues if issue.severity == "error"]
    return [(error.kind, error.file.name) for error in errors]


def get_boxes_by_path(dataset):
    return {dataset.get_relative_path(image): get_boxes(dataset, image) for image in dataset.images}


def get_paths_by_split(dataset):
    return {
        split: [*map(dataset.get_relative_path, images)] for split, images in dataset.splits.items()
    }


def get_stems_by_split(dataset):
    return {
        split: sorted(image.path.stem for image in images)
        for split, images in dataset.splits.items()
    }
