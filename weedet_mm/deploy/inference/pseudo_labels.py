"""Detections as pseudo-labels, for correcting in LabelImg. No existing label file is replaced."""

import json
import logging
from collections import Counter
from pathlib import Path

import numpy as np

from weedet_mm.data.formats.coco import build_coco_dict
from weedet_mm.data.formats.voc import format_voc
from weedet_mm.data.formats.yolo import format_yolo, read_class_list
from weedet_mm.data.structures import ImageRecord
from weedet_mm.deploy.inference.sources import SourceFrame, Sources
from weedet_mm.errors import UserError
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.detections import Detections
from weedet_mm.utils.fileio import write_texts_atomically
from weedet_mm.utils.text import casefold_name

LABEL_DIRECTORY, COCO_FILE, CLASS_LIST_FILE = "labels", "drafts.json", "classes.txt"
SUFFIXES = dict(voc=".xml", yolo=".txt")
LABEL_SUFFIXES = (*SUFFIXES.values(), ".json")

logger = logging.getLogger(__name__)


class PseudoLabelWriter:
    """Writes pseudo-labels under `output_directory`/labels, marked as unreviewed."""

    def __init__(
        self, output_directory: Path, format: str, detector: BaseDetector, sources: Sources
    ) -> None:
        self.directory, self.format = output_directory / LABEL_DIRECTORY, format
        self.classes, self.roles = detector.classes, detector.roles
        self.coco_images: list[tuple[str, ImageRecord]] = []
        self.skipped_count = 0
        if format not in ("coco", *SUFFIXES):
            raise UserError(f"save_labels must be one of voc, yolo, coco, got {format!r}.")
        if not sources.images:
            raise UserError("Pseudo-labels are for images, and not for video or a camera.")
        if format == "coco" and (self.directory / COCO_FILE).exists():
            raise UserError(f"{self.directory / COCO_FILE} exists already. Choose another --out.")
        self.stem_counts = Counter(map(_get_stem_key, sources.images))
        # LabelImg needs the list in each directory of labels.
        paths = sources.images if format == "yolo" else []
        parents = sorted({path.parent.relative_to(sources.root) for path in paths})
        self.class_lists = [self.directory / parent / CLASS_LIST_FILE for parent in parents]
        for path in filter(Path.exists, self.class_lists):
            if list(read_class_list(path).names.values())[: len(self.classes)] != self.classes:
                raise UserError(
                    f"{path} lists other classes than the model's. Choose another --out."
                )

    def add(self, source_frame: SourceFrame, detections: Detections) -> None:
        """Write an image's pseudo-labels, unless it has a label file. `close` writes COCO's."""
        if source_frame.index is not None:
            return
        path, size = Path(str(source_frame.frame.source)), source_frame.frame.size
        boxes = detections.boxes.round()  # LabelImg works in integer pixels
        annotations = (boxes, detections.labels, np.zeros(len(boxes), bool))
        image = ImageRecord(path, source_frame.name, 0, size, *annotations, has_pseudo_labels=True)
        image = image.select_boxes((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0)
        # a.jpg and a.png get a.jpg.xml and a.png.xml.
        stems = [path.name] if self.stem_counts[_get_stem_key(path)] > 1 else [path.stem, path.name]
        directory = (self.directory / source_frame.name).parent
        names = [stem + suffix for stem in stems for suffix in LABEL_SUFFIXES]
        if self.format == "coco":
            self.coco_images.append((source_frame.name, image))
        elif any((parent / name).exists() for parent in (path.parent, directory) for name in names):
            self.skipped_count += 1
        elif self.format == "voc":
            text = format_voc(image, path.name, self.classes)
            write_texts_atomically({directory / f"{stems[0]}.xml": text})
        elif len(image.boxes):  # an empty YOLO file cannot store the pseudo-label mark
            text = format_yolo(image, self.classes)
            write_texts_atomically({directory / f"{stems[0]}.txt": text})

    def close(self) -> None:
        """Write the class lists or the COCO file, and log the output directory."""
        class_text = "".join(f"{name}\n" for name in self.classes)
        for path in self.class_lists:
            if not path.exists():
                write_texts_atomically({path: class_text})
        if self.coco_images:
            content = build_coco_dict(self.coco_images, self.classes, self.roles)
            write_texts_atomically({self.directory / COCO_FILE: json.dumps(content)})
        count = self.skipped_count
        skipped = f" {count} images have labels already, and got none." if count else ""
        logger.info(f"The pseudo-labels are in {self.directory}.{skipped}")


def _get_stem_key(path: Path) -> str:
    return casefold_name(str(path.with_suffix("")))
