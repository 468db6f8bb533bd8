"""A bundle's first result, and its memory over many frames. Run it with the robot's Python."""

import json
import sys
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

from weedet_mm.runtime import Detector


def read_memory_mb(key: str = "VmRSS") -> float:
    """Return the field `key` of this process's status, in MB."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if key in line)
    return int(line.split()[1]) * 1024 / 1e6


if __name__ == "__main__":
    bundle, directory, frame_count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    image_paths = sorted(directory.glob("*.jpg"))
    detector = Detector(bundle)
    detector(image_paths[0])
    print("first result")
    memory = [read_memory_mb()]
    for count, _ in enumerate(detector.stream(islice(cycle(image_paths), frame_count)), 1):
        if count in (frame_count // 10, frame_count // 2, frame_count):
            memory.append(read_memory_mb())
    has_torch = find_spec("torch") is not None
    print(json.dumps(dict(memory=memory, peak=read_memory_mb("VmHWM"), has_torch=has_torch)))
