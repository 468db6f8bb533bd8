"""Image records with real scans and no labels, for tests of the links between images."""

from pathlib import Path

import numpy as np

from tests.dataset_builders import write_files
from weedet_mm.data.loading.image_scan import scan_images
from weedet_mm.data.splitting.scenes import find_leaks, group_scenes
from weedet_mm.data.structures import ImageRecord

ROOT = Path("set")


def make_scanned_images(images_by_name, root=ROOT):
    """Save and scan each image. A value of None stands for an image unlike any other."""
    write_files(images_by_name, root)
    paths = [root / name for name in images_by_name]
    no_boxes = np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool)
    return [
        ImageRecord(path, path.name, 0, scan.size, *no_boxes, scan=scan)
        for path, scan in scan_images(paths, None, [], {}).items()
    ]


def get_leak_stems(held_out, seen):
    return {
        path.stem: seen_path.stem for path, seen_path in find_leaks(held_out, seen, ROOT).items()
    }


def count_scenes(images):
    return len(set(group_scenes(images, ROOT)))
