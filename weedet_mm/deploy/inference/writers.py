"""The outputs of `weedet predict`, written incrementally so that an interrupted run keeps them."""

import csv
import json
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from weedet_mm.deploy.inference.media_files import VIDEO_SUFFIXES
from weedet_mm.deploy.inference.result_files import PREVIEW_DIRECTORY, TABLE_FILES, ResultFiles
from weedet_mm.deploy.inference.sources import SourceFrame
from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.drawing import draw_boxes
from weedet_mm.runtime.images import IMAGE_SUFFIXES, Size, compute_fitted_size, resize_image
from weedet_mm.utils.fileio import attribute_errors_to
from weedet_mm.utils.text import escape_spreadsheet_text

MAX_VIDEO_SIZE = 1920


class DetectionWriter:
    """Writes a JSON line and a CSV row of counts per frame, and a CSV row per box."""

    def __init__(self, results: ResultFiles, classes: list[str], stack: ExitStack) -> None:
        self.classes = classes
        paths = [results.create_file(name) for name in TABLE_FILES]
        for path in paths:
            stack.callback(results.mark_complete, path)
        self.jsonl_file, *csv_files = (
            stack.enter_context(path.open("w", 1, "utf-8", "backslashreplace", ""))
            for path in paths
        )
        self.box_writer, self.count_writer = map(csv.writer, csv_files)
        self.box_writer.writerow(["file", "frame", "class", "score", "x1", "y1", "x2", "y2"])
        self.count_writer.writerow(["file", "frame", *map(escape_spreadsheet_text, classes)])

    def add(self, source_frame: SourceFrame, detections: Detections) -> None:
        """Append one frame's detections to the three files."""
        names = [self.classes[label] for label in detections.labels]
        scores = detections.scores.astype(float).round(4).tolist()
        rows = list(zip(names, scores, detections.boxes.round(1).tolist(), strict=True))
        width, height = source_frame.frame.size
        file_name, index, time = source_frame.name, source_frame.index, source_frame.time
        time = None if time is None else round(time, 3)
        record = dict(file=file_name, frame=index, time=time, width=width, height=height)
        entries = [{"class": name, "score": score, "box": box} for name, score, box in rows]
        self.jsonl_file.write(json.dumps(dict(record, detections=entries)) + "\n")
        prefix = [escape_spreadsheet_text(file_name), index]
        self.box_writer.writerows(
            [*prefix, escape_spreadsheet_text(name), score, *box] for name, score, box in rows
        )
        counts = np.bincount(detections.labels, minlength=len(self.classes))
        self.count_writer.writerow([*prefix, *counts])


class PreviewWriter:
    """Images are drawn at the scale that they were decoded at, and video at its original size."""

    def __init__(self, results: ResultFiles, classes: list[str], stack: ExitStack) -> None:
        self.results, self.classes = results, classes
        self.video_name: str | None = None
        self.video_stack = stack.enter_context(ExitStack())

    def add(self, source_frame: SourceFrame, detections: Detections) -> None:
        """Draw `detections`, and write a JPEG or append a frame to the preview video."""
        image, size = source_frame.frame.image, source_frame.frame.size
        if isinstance(source_frame.frame.source, np.ndarray):
            preview_size = compute_fitted_size(size, min(max(size), MAX_VIDEO_SIZE))
            image = resize_image(source_frame.frame.source, preview_size)
        pairs = zip(detections.labels, detections.scores, strict=True)
        captions = [f"{self.classes[label]} {score:.2f}" for label, score in pairs]
        boxes = detections.boxes * image.shape[1] / size[0]
        image = draw_boxes(image, boxes, detections.labels.tolist(), captions)
        if source_frame.time is None or source_frame.fps is None:
            path = self._create_file(source_frame.name, ".jpg")
            with attribute_errors_to(path):
                path.write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
            self.results.mark_complete(path)
            return
        if source_frame.name != self.video_name:
            self._start_video(source_frame.name, (image.shape[1], image.shape[0]), source_frame.fps)
        self.video_writer.write(image, source_frame.time)

    def _start_video(self, name: str, size: Size, fps: float) -> None:
        from weedet_mm.deploy.inference.video_writer import VideoWriter  # importing PyAV is slow

        self.video_stack.close()
        path = self._create_file(name, ".mp4")
        self.video_stack.callback(self.results.mark_complete, path)
        self.video_name, self.video_writer = name, VideoWriter(path, size, fps)
        self.video_stack.callback(self.video_writer.close)

    def _create_file(self, name: str, suffix: str) -> Path:
        """`a.jpg` keeps its name and `a.png` gets `a.png.jpg`, so `a.png.jpg` gets one more."""
        inner_suffix = Path(Path(name).stem).suffix.lower()
        keeps_name = name.endswith(suffix) and inner_suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES
        return self.results.create_file(f"{PREVIEW_DIRECTORY}/{name}{'' if keeps_name else suffix}")
