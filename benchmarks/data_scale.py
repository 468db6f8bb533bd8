"""Time and peak memory of `weedet data check` and `split` on large generated datasets."""

import argparse
import os
import tempfile
from pathlib import Path

from generated_sets import generate_voc_dataset
from measure import print_table, run_python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", dest="work_dir", type=Path, required=True, help="needs 0.1 MB per image"
    )
    parser.add_argument(
        "--photos", dest="image_counts", type=int, nargs="+", default=[1_400, 14_000, 140_000]
    )
    args = parser.parse_args()
    rows = []
    for image_count in args.image_counts:
        data = generate_voc_dataset(args.work_dir / str(image_count), image_count)
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=args.work_dir)  # a cold cache
        check = run_python("-m", "weedet_mm", "data", "check", data)
        flags = ["--out", args.work_dir / f"split{image_count}", "--overwrite"]
        split = run_python("-m", "weedet_mm", "data", "split", data, *flags)
        rows.append(
            {
                "Images": f"{image_count:,}",
                "check, s": f"{check.seconds:.1f}",
                "split, s": f"{split.seconds:.1f}",
                "Peak GB": f"{max(check.peak_gb, split.peak_gb):.2f}",
                "Result": check.lines[-1][1].strip(),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
