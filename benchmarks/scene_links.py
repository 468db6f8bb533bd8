"""Recall and false links of the leak check, on real datasets that have leak-free splits.

Edited copies of val and test images, under meaningless names, are searched for among the originals
and every dataset's training images. Only a link to a copy's own original counts.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
from measure import print_table

from weedet_mm.data.loading.image_scan import scan_images
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.splitting.scenes import find_leaks, group_scenes
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord

JPEG_QUALITY = 70  # below the 75 to 95 that export tools default to
EXPORT_SIZE = 416  # pixels: a common size of Roboflow exports

Edit = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


def stretch_image(image: np.ndarray) -> np.ndarray:
    """Stretch a square image to 16:10, and any other to a square."""
    size = (640, 400) if image.shape[0] == image.shape[1] else (EXPORT_SIZE, EXPORT_SIZE)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def letterbox_image(image: np.ndarray) -> np.ndarray:
    """Pad a square image to 4:3, and a wide one to a square."""
    height, width = image.shape[:2]
    y, x = ((width - height) // 2, 0) if width > height else (0, width // 6)
    return cv2.copyMakeBorder(image, y, y, x, x, cv2.BORDER_CONSTANT, value=(114, 114, 114))


def crop_image(image: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Remove `fraction` of the width and of the height, at a random offset."""
    height, width = (round(length * (1 - fraction)) for length in image.shape[:2])
    y, x = rng.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    return image[y : y + height, x : x + width]


def cut_tiles(image: np.ndarray, overlap: float) -> tuple[np.ndarray, np.ndarray]:
    """Return two square tiles that overlap by the fraction `overlap`."""
    size = int(image.shape[1] / (2 - overlap))
    return image[:size, :size], image[:size, -size:]


EDITS: dict[str, Edit] = {
    "stretched": lambda image, _: (image, stretch_image(image)),
    "stretched, flipped": lambda image, _: (image, stretch_image(image)[::-1]),
    "letterboxed, flipped": lambda image, _: (image, letterbox_image(image)[:, ::-1]),
    "cropped 10%": lambda image, rng: (image, crop_image(image, 0.1, rng)),
    "cropped 10%, stretched": lambda image, rng: (
        image,
        stretch_image(crop_image(image, 0.1, rng)),
    ),
    "cropped 25%, rotated 90°": lambda image, rng: (image, np.rot90(crop_image(image, 0.25, rng))),
    "cropped 50%": lambda image, rng: (image, crop_image(image, 0.5, rng)),
    "tiles, 20% overlap": lambda image, _: cut_tiles(image, 0.2),
    "tiles, 10% overlap": lambda image, _: cut_tiles(image, 0.1),
}


def scan_arrays(
    images: Sequence[np.ndarray], template: ImageRecord, root: Path
) -> list[ImageRecord]:
    """Save and scan `images` under random names, which tell nothing and are not neighbours."""
    rng = np.random.default_rng(len(images))
    paths = [root / f"{rng.bytes(8).hex()}z.jpg" for _ in images]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    scans = scan_images(paths, None, [], {})
    return [replace(template, path=path, size=scans[path].size, scan=scans[path]) for path in paths]


def measure_recall(datasets: Sequence[AnnotatedDataset], count: int, seed: int) -> list[dict]:
    """Return one row per edit: how many edited copies are linked to their originals."""
    distractors = [image for dataset in datasets for image in dataset.split("train")]
    rows = {name: dict(Copy=name) for name in EDITS}
    for dataset in datasets:
        held_out, rng = dataset.split("val") + dataset.split("test"), np.random.default_rng(seed)
        held_out = [held_out[index] for index in rng.permutation(len(held_out))]
        originals = select_unlinked_images(held_out, dataset.root, count)
        images = [cv2.imread(str(original.path)) for original in originals]
        for name, edit in EDITS.items():
            with tempfile.TemporaryDirectory() as directory:
                root = Path(directory)
                edited = [part for image in images for part in edit(image, rng)]
                records = scan_arrays(edited, originals[0], root)
            seen, copies = records[::2], records[1::2]
            leaks = find_leaks(copies, [*distractors, *seen], root)
            pairs = zip(copies, seen, strict=True)
            link_count = sum(leaks.get(copy.path) == original.path for copy, original in pairs)
            rows[name][dataset.root.name] = f"{link_count} of {len(copies)}"
    return list(rows.values())


def select_unlinked_images(
    images: Sequence[ImageRecord], root: Path, count: int
) -> list[ImageRecord]:
    """Return up to `count` of `images`, none of which is linked to another by content."""
    selected: list[ImageRecord] = []
    for index, image in enumerate(images):
        renamed = replace(image, path=root / f"{index}z.jpg")
        earlier = [replace(seen, path=root / f"{i}y.jpg") for i, seen in enumerate(selected)]
        if len(selected) < count and not (earlier and find_leaks([renamed], earlier, root)):
            selected.append(image)
    return selected


def measure_false_links(datasets: Sequence[AnnotatedDataset]) -> list[dict]:
    """Return one row per dataset: its scenes, and the links that should not exist."""
    foreign_leaks: Counter[Path] = Counter()
    for dataset, other in permutations(datasets, 2):
        foreign_leaks[dataset.root] += len(find_leaks(dataset.images, other.images, dataset.root))
    rows = []
    for dataset in datasets:
        sizes = np.bincount(group_scenes(dataset.images, dataset.root))
        held_out = dataset.split("val") + dataset.split("test")
        leaks = find_leaks(held_out, dataset.split("train"), dataset.root)
        rows.append(
            {
                "Dataset": dataset.root.name,
                "Images": len(dataset.images),
                "Scenes": len(sizes),
                "Largest scene": sizes.max(),
                "Leaks from train": f"{len(leaks)} of {len(held_out)}",
                "Links to other datasets": foreign_leaks[dataset.root],
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=40, help="originals per dataset")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    datasets = [load_dataset(path) for path in args.data]
    print_table(measure_recall(datasets, args.count, args.seed))
    print()
    print_table(measure_false_links(datasets))


if __name__ == "__main__":
    main()
