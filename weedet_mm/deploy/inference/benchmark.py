"""`weedet bench`: the latency of each inference stage, and the throughput."""

import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from weedet_mm.deploy.inference.sources import find_sources
from weedet_mm.errors import UserError
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.tiling import compute_tile_grid

STAGES = ("decode", "preprocess", "network", "postprocess")
CAMERA_SIZE = (1456, 1088)  # a Raspberry Pi's global shutter camera
WARM_UP_RUNS = 5


def benchmark_detector(
    detector: BaseDetector, source: str | Path | None = None, runs: int = 200
) -> dict[str, Any]:
    """Return each stage's latency in milliseconds, and the throughput of `detector.stream`.

    Without `source`, a generated background image is used.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = find_sources(source).images if source else [_generate_image(Path(directory))]
        if not paths:
            raise UserError("`weedet bench` times images, and source has none.")
        times = [_time_stages(detector, path) for path in islice(cycle(paths), WARM_UP_RUNS + runs)]
        start_time = time.perf_counter()
        box_count = sum(map(len, detector.stream(islice(cycle(paths), runs))))
        seconds = time.perf_counter() - start_time
    times_by_stage = 1000 * np.array([[*row, sum(row)] for row in times[WARM_UP_RUNS:]]).T
    return dict(
        runs=runs,
        inference_precision=detector.inference_precision,
        milliseconds={
            stage: dict(median=float(np.median(values)), p99=float(np.percentile(values, 99)))
            for stage, values in zip((*STAGES, "total"), times_by_stage, strict=True)
        },
        images_per_second=runs / seconds,
        boxes_per_image=box_count / runs,
    )


def _time_stages(detector: BaseDetector, path: Path) -> list[float]:
    seconds = dict.fromkeys(STAGES, 0.0)

    def time_call(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*arguments)
        seconds[stage] += time.perf_counter() - start_time
        return result

    decoded = time_call("decode", detector.decode_file, path)
    frame = time_call("preprocess", detector.build_frame, path, decoded)
    tiles, tile_detections = compute_tile_grid(frame.size, detector.tile), []
    for tile in tiles:
        input_image = time_call("preprocess", detector.build_input_image, frame, tile)
        outputs = time_call("network", detector.infer, input_image)
        detections = time_call("postprocess", detector.select_detections, outputs)
        detections = time_call("postprocess", detector.rescale_detections, detections, frame, tile)
        tile_detections.append(detections)
    time_call("postprocess", detector.merge, tiles, tile_detections)
    return list(seconds.values())


def _generate_image(directory: Path) -> Path:
    soil = np.random.default_rng(0).normal((70, 100, 130), 20, (272, 364, 3)).clip(0, 255)
    image, path = cv2.resize(soil.astype(np.uint8), CAMERA_SIZE), directory / "soil.jpg"
    path.write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
    return path
