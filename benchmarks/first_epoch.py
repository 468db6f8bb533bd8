"""Seconds from the command to the first epoch on 16 MP images, for weedet_mm and Ultralytics."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

from generated_sets import generate_coco_dataset
from measure import BASELINE_SCRIPT, ROOT, add_baseline_python_argument, print_table, run_python

ROUND_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", dest="work_dir", type=Path, required=True, help="needs 10 MB per image"
    )
    parser.add_argument("--photos", dest="image_counts", type=int, nargs="+", default=[100, 500])
    add_baseline_python_argument(parser)
    args = parser.parse_args()
    rows = []
    for image_count in args.image_counts:
        data = generate_coco_dataset(args.work_dir / str(image_count), image_count, 4608, 3456)
        baseline_directory = args.work_dir / f"peer{image_count}"
        baseline_args = [BASELINE_SCRIPT, data, "--out", baseline_directory, "--size", 640]
        run_baseline = partial(run_python, *baseline_args, python=args.baseline_python)
        run_baseline("--copy-only")
        weedet_args = [ROOT / "tools/train.py", ROOT / "configs/yolov8/yolov8n.py", "--data", data]
        weedet_args += ["--size", 640, "--work-dir", args.work_dir / "run", "--overwrite"]
        rounds = [
            (
                run_baseline(until="Starting training").seconds,
                run_python(*weedet_args, until="Training on").seconds,
            )
            for _ in range(ROUND_COUNT)
        ]
        baseline_seconds, seconds = map(median, zip(*rounds, strict=True))
        cells = {"Ultralytics, s": f"{baseline_seconds:.1f}", "weedet_mm, s": f"{seconds:.1f}"}
        speedup = f"{baseline_seconds / seconds:.1f}x"
        rows.append({"Images": image_count, **cells, "Speedup": speedup})
    print_table(rows)


if __name__ == "__main__":
    main()
