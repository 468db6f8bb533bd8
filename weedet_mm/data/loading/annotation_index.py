"""Reading every label file of a dataset, and indexing its annotations by image."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from weedet_mm.data.file_index import (
    SPLIT_WORDS,
    TRAINVAL,
    FileIndex,
    parse_split_name,
)
from weedet_mm.data.formats import coco, labelme, voc, yolo
from weedet_mm.data.formats.common import RawAnnotations
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.loading.class_lists import ClassLists
from weedet_mm.data.loading.image_index import ImageIndex
from weedet_mm.data.options import ReadOptions
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import casefold_name

SUFFIX_SYNONYMS = {".jpeg": ".jpg", ".jfif": ".jpg", ".tiff": ".tif"}


class AnnotationIndex:
    """The annotations in the files of `file_index`, by image.

    Args:
        source_file: A COCO file or a data.yaml to which reading is limited.
    """

    def __init__(
        self,
        file_index: FileIndex,
        source_file: Path | None,
        options: ReadOptions,
        issues: list[DataIssue],
    ) -> None:
        self.file_index, self.options, self.issues = file_index, options, issues
        self.image_index = ImageIndex(file_index.images, file_index.root, file_index.base)
        self.labels: dict[Path, list[RawAnnotations]] = defaultdict(list)
        self.processed_images: set[Path] = set()  # images that have labels or a reported issue
        # Images that a COCO file lists with no annotations, and why they may not be background.
        self.ambiguous_labels: dict[Path, tuple[RawAnnotations, str]] = {}
        self.orphans: dict[str, Path] = {}  # by stem: label files with no image in the dataset
        self.unread_paths: dict[str, Path] = {}  # by stem: files that may be labels
        self.listed_classes: list[str] = []
        self.roles: dict[str, str] = {}
        self.category_ids: dict[Path, dict[str, Any]] = {}
        self.coco_splits: dict[str, list[Path]] = defaultdict(list)
        self.yamls: list[yolo.DataYaml] = []  # those that define the dataset's splits
        self.split_lists: list[Path] = []

        paths_by_suffix = file_index.other_files
        if source_file and source_file.suffix.lower() == ".json":
            self._read_coco([source_file])
        else:
            class_lists = self._read_class_lists(source_file)
            if not source_file:
                self._read_labelme(self._read_coco(paths_by_suffix[".json"]))
                self._read_voc(paths_by_suffix[".xml"])
            self._read_yolo(class_lists)
            self._report_unrelated_directories()
            read_paths = {labels.source for group in self.labels.values() for labels in group}
            for path in paths_by_suffix[".xml"] + paths_by_suffix[".json"]:
                if path not in read_paths:
                    self.unread_paths[casefold_name(path.stem)] = path
        if options.iscrowd is None:
            self._report_crowd_regions()

    def _try_read[Result](
        self, reader: Callable[..., Result], path: Path, *args: Any
    ) -> Result | None:
        try:
            return reader(path, *args)
        except AnnotationParseError as error:
            self.issues.append(error.to_issue(path))
            return None

    def _add_labels(self, images: list[Path], labels: RawAnnotations | None, path: Path) -> None:
        self.processed_images.update(images)
        if len(images) > 1:
            message = f"these labels fit both {images[0]} and {images[1]}"
            self.issues.append(DataIssue("ambiguous_photo", path, message))
        elif labels and images:
            outcome = "it is skipped" if labels.boxes else f"{images[0].name} is left out"
            for description, line in labels.boxless:
                message = f"{description} has no box, so {outcome}"
                self.issues.append(DataIssue("no_box", path, message, line))
            if labels.boxes or not labels.boxless:
                self.labels[images[0]].append(labels)
        elif labels:
            self.orphans.setdefault(casefold_name(path.stem), path)
            message = "no image has this name in the corresponding directory"
            self.issues.append(DataIssue("orphan_labels", path, message))

    def _read_class_lists(self, source_file: Path | None) -> ClassLists:
        paths_by_suffix, base, encoding = (
            self.file_index.other_files,
            self.file_index.base,
            self.options.encoding,
        )
        yaml_paths = paths_by_suffix[".yaml"] + paths_by_suffix[".yml"]
        external_paths = [path for path in yaml_paths if not path.is_relative_to(base)]
        paths = (
            [source_file]
            if source_file
            else [path for path in yaml_paths if path not in external_paths]
        )
        descriptions = [
            description
            for path in dict.fromkeys(paths + external_paths)
            if (description := self._try_read(yolo.read_data_yaml, path, encoding))
        ]
        self.yamls = [entry for entry in descriptions if entry.classes.path in paths]
        for description in self.yamls:
            self.roles |= description.roles
        text_lists = [
            class_list
            for suffix in (".txt", ".names", ".labels")
            for path in paths_by_suffix[suffix]
            if casefold_name(path.name) in yolo.CLASS_LISTS
            and (class_list := self._try_read(yolo.read_class_list, path, encoding))
        ]
        class_lists = ClassLists([entry.classes for entry in descriptions], text_lists, self.issues)
        self.listed_classes += class_lists.names
        return class_lists

    def _read_coco(self, paths: list[Path]) -> list[Path]:
        """Read those of `paths` that are COCO files, and return the others."""

        def is_train(path: Path) -> bool:
            splits = {_get_coco_split(path), self.image_index.get_location(path.parent)[0]}
            return bool(splits & {"train", TRAINVAL})

        other_paths = []
        # The train file first, since the first to list the classes sets their order.
        for path in sorted(paths, key=is_train, reverse=True):
            try:
                if content := coco.read_coco(path, self.options, self.issues):
                    self._add_coco(content, path)
                else:
                    other_paths.append(path)
            except AnnotationParseError as error:
                self.issues.append(error.to_issue(path))
        return other_paths

    def _add_coco(self, content: coco.CocoFile, path: Path) -> None:
        split = _get_coco_split(path) or self.image_index.get_location(path.parent)[0]
        subset = path.stem.removeprefix("instances_")
        self.listed_classes += content.category_ids
        self.category_ids[path] = content.category_ids
        self.roles = content.roles | self.roles
        for labels in content.incomplete_images:
            images = self.image_index.find(str(labels.name), path.parent, split, subset)
            self.processed_images.update(images)
        for labels in content.images:
            images = self.image_index.find(str(labels.name), path.parent, split, subset)
            if not images:
                self.issues.append(DataIssue("missing_photo", path, f"{labels.name} is not here"))
                continue
            image, suffix = images[0], PurePosixPath(str(labels.name)).suffix
            is_other_format = _get_format(suffix) != _get_format(image.suffix)
            if is_other_format and suffix.lower() in IMAGE_SUFFIXES:
                message = f"{labels.name} is not here, and is read as {image}"
                self.issues.append(DataIssue("image_suffix", path, message))
            if not image.is_relative_to(self.file_index.base):
                self.orphans[casefold_name(image.stem)] = path
            if content.ambiguity and not labels.boxes and len(images) == 1:
                self.ambiguous_labels[image] = labels, content.ambiguity
            else:
                self._add_labels(images, labels, path)
            if split:
                self.coco_splits[split].append(image)

    def _report_unrelated_directories(self) -> None:
        """Report each label directory that only its file names connect to its images."""
        index = self.image_index
        pairs = {
            (labels.source.parent, image.parent)
            for image, group in self.labels.items()
            for labels in group
            if labels.name is None  # a COCO file names its images
        }
        for label_directory, image_directory in sorted(pairs):
            names = set(index.get_location(label_directory)[1])
            is_related = names.issubset(index.get_location(image_directory)[1])
            if not is_related and not index.is_label_directory(label_directory):
                message = f"its labels are paired with {image_directory} by file name alone"
                self.issues.append(DataIssue("label_directory", label_directory, message))

    def _report_crowd_regions(self) -> None:
        """CVAT sets iscrowd on every mask, so the flag alone does not mean a crowd."""
        all_labels = [labels for group in self.labels.values() for labels in group]
        boxes = [(labels.source, box) for labels in all_labels for box in labels.boxes]
        trainable_classes = {box.name for _, box in boxes if not box.crowd}
        counts = Counter((path, box.name, box.is_cvat_mask) for path, box in boxes if box.crowd)
        for (path, name, is_cvat_mask), count in counts.items():
            message = f"{count} annotations of {name} have iscrowd=1"
            if is_cvat_mask:
                kind, detail = "ambiguous_iscrowd", "which CVAT sets on any mask"
            elif name not in trainable_classes:
                kind, detail = "ambiguous_iscrowd", "and the class has no others"
            else:
                kind, detail = "crowd_region", "so they are ignored regions"
            self.issues.append(DataIssue(kind, path, f"{message}, {detail}"))

    def _read_labelme(self, paths: list[Path]) -> None:
        for path, images in self.image_index.pair(paths).items():
            try:
                content = labelme.read_labelme(path, self.options.encoding)
            except AnnotationParseError as error:
                if images:  # any other file is unrelated
                    self.issues.append(error.to_issue(path))
                    self.processed_images.update(images)
                continue
            if content:
                labels, image_path = content
                if image := self.image_index.find_literal(image_path, path.parent):
                    # A file that was copied for another image still has the first's imagePath.
                    is_copy = images and casefold_name(image.stem) != casefold_name(images[0].stem)
                    is_beside = images and images[0].parent == path.parent and image not in images
                    images = [image, images[0]] if is_copy or is_beside else [image]
                self._add_labels(images, labels, path)

    def _read_voc(self, paths: list[Path]) -> None:
        for path, images in self.image_index.pair(paths).items():
            try:
                if labels := voc.read_voc(path, self.options.encoding):
                    self._add_labels(images, labels, path)
            except AnnotationParseError as error:
                # Any other file is unrelated.
                if images or casefold_name(path.name) == "annotations.xml":
                    self.issues.append(error.to_issue(path))
                    self.processed_images.update(images)

    def _read_yolo(self, class_lists: ClassLists) -> None:
        paths_by_suffix = self.file_index.other_files
        paths = [
            path
            for path in paths_by_suffix[".txt"] + paths_by_suffix[".names"]
            if casefold_name(path.name) not in yolo.CLASS_LISTS
        ]
        pairs, other_paths = {}, [path for path in paths if path.suffix.lower() != ".txt"]
        text_paths = [path for path in paths if path.suffix.lower() == ".txt"]
        for path, images in self.image_index.pair(text_paths).items():
            if not images and parse_split_name(path.stem):
                if path.is_relative_to(self.file_index.base):
                    self.split_lists.append(path)
            # Where there is no image, or it has labels already, the text may be a note.
            elif (images and images[0] not in self.processed_images) or yolo.is_yolo_file(path):
                pairs[path] = images
            elif not images:
                other_paths.append(path)
        directories = list(dict.fromkeys(path.parent for path, images in pairs.items() if images))
        other_directories = {labels[0].source.parent for labels in self.labels.values()}
        selected = class_lists.select(directories, other_directories, self.image_index, other_paths)
        labels_by_directory = defaultdict(list)
        for path, images in pairs.items():
            classes, issues = (selected[path.parent], self.issues) if images else (None, [])
            labels = self._try_read(yolo.read_yolo, path, classes, self.options, issues)
            self._add_labels(images, labels, path)
            if labels and images:
                labels_by_directory[path.parent].append(labels)
        if self.options.yolo_rows is None:
            for directory_labels in labels_by_directory.values():
                self.issues += yolo.report_triangles(directory_labels)


def _get_coco_split(path: Path) -> str | None:
    trainval_pattern = r"train(ing)?[\W_]*(and[\W_]*)?val(id|idation)?(?![a-z])"
    stem = re.sub(trainval_pattern, TRAINVAL, casefold_name(path.stem))
    splits = [SPLIT_WORDS.get(word) for word in re.findall("[a-z]+", stem)]
    return next(filter(None, reversed(splits)), None)


def _get_format(suffix: str) -> str:
    return SUFFIX_SYNONYMS.get(suffix.lower(), suffix.lower())
