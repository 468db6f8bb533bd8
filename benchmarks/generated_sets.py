"""Large generated datasets for timing. Images are all distinct, and have realistic file sizes."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

CLASS_COUNT = 25
VOC_TEMPLATE = (
    "<annotation><size><width>{0}</width><height>{1}</height></size>\n"
    + "<object><name>species{2}</name><bndbox><xmin>{3}</xmin><ymin>40</ymin>"
    "<xmax>{4}</xmax><ymax>200</ymax></bndbox></object>\n"
    "<object><name>species{2}</name><bndbox><xmin>{3}</xmin><ymin>240</ymin>"
    "<xmax>{4}</xmax><ymax>400</ymax></bndbox></object>\n</annotation>\n"
)


def write_images(paths: list[Path], width: int, height: int) -> None:
    """Write a random JPEG at each of `paths` that does not exist."""
    noise = np.random.default_rng(0).integers(0, 22, (height, width + 256, 3), np.uint8)

    def write_image(index: int) -> None:
        if not paths[index].exists():
            rng = np.random.default_rng(index)
            coarse = rng.integers(40, 200, (60, 80, 1), np.uint8).repeat(3, axis=2)
            image = cv2.resize(coarse, (width, height)) + noise[:, rng.integers(256) :][:, :width]
            paths[index].parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(paths[index]), image, [cv2.IMWRITE_JPEG_QUALITY, 90])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_image, range(len(paths))))


def generate_voc_dataset(root: Path, count: int, width: int = 640, height: int = 480) -> Path:
    """Write one directory per class, with a Pascal VOC file beside each image."""
    paths = [root / f"species{index % CLASS_COUNT}" / f"{index}.jpg" for index in range(count)]
    write_images(paths, width, height)
    for index, path in enumerate(paths):
        left = index % 300
        path.with_suffix(".xml").write_text(
            VOC_TEMPLATE.format(width, height, index % CLASS_COUNT, left, left + 90)
        )
    return root


def generate_coco_dataset(root: Path, count: int, width: int, height: int) -> Path:
    """Write a COCO dataset with 90% of the images in train, and the rest in val."""
    write_images([root / "images" / f"{index}.jpg" for index in range(count)], width, height)
    (root / "annotations").mkdir(exist_ok=True)
    for split, ids in dict(train=range(count // 10, count), val=range(count // 10)).items():
        box = [width // 4, height // 4, width // 5, height // 5]
        coco = dict(
            images=[dict(id=id, file_name=f"{id}.jpg", width=width, height=height) for id in ids],
            annotations=[dict(id=id + 1, image_id=id, category_id=1, bbox=box) for id in ids],
            categories=[dict(id=1, name="weed")],
        )
        (root / "annotations" / f"{split}.json").write_text(json.dumps(coco))
    return root
