"""weedet_mm's small models against the fastest of Ultralytics', from image file to boxes.

Nothing else may run meanwhile.
"""

import argparse
from itertools import product
from pathlib import Path
from statistics import mean, median

from measure import add_baseline_python_argument, print_table
from side_by_side import BACKENDS, LatencyComparison


def parse_named_weights(text: str) -> tuple[str, Path]:
    name, path = text.split("=", 1)
    return name, Path(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the COCO dataset that all were trained on")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    for flag in ("--ours", "--peers"):
        parser.add_argument(
            flag, nargs="+", type=parse_named_weights, required=True, metavar="NAME=WEIGHTS"
        )
    parser.add_argument("--sizes", type=int, nargs="+", default=[320, 640])
    add_baseline_python_argument(parser)
    args = parser.parse_args()
    checkpoints, baselines = dict(args.ours), dict(args.peers)
    comparison = LatencyComparison(checkpoints, baselines, args.work_dir, args.baseline_python)
    rows = []
    for size, backend in product(args.sizes, BACKENDS):
        results = comparison(args.data, size, backend)
        ms = {name: median(timing["ms"]) for name, timing in results.items()}
        min_baseline_ms = min(ms[name] for name in baselines)
        row: dict[str, object] = dict(Size=size, Backend=backend)
        for name, timing in results.items():
            ratio = f", {min_baseline_ms / ms[name]:.2f}x" if name in checkpoints else ""
            row[name] = f"{ms[name]:.1f} ms{ratio} ({mean(timing['boxes']):.0f} boxes)"
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
