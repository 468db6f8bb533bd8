"""Peak memory of one epoch on a dataset that fits the image cache, and on one 10x as large."""

import argparse
from pathlib import Path

from generated_sets import generate_coco_dataset
from measure import print_table, train

SIZE, CACHE_GB = 192, 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", dest="work_dir", type=Path, required=True, help="needs 1 GB")
    args = parser.parse_args()
    rows = []
    for image_count in (900, 9000):
        data = generate_coco_dataset(args.work_dir / str(image_count), image_count, 512, 512)
        options = ["--size", SIZE, "--overwrite", "--cfg-options", f"cache_gb={CACHE_GB}"]
        peak_gb = train("YOLOv8n", data, args.work_dir / "run", 1, *options).peak_gb
        decoded_gb = f"{image_count * 3 * SIZE**2 / 1e9:.2f}"
        rows.append({"Images": image_count, "Decoded GB": decoded_gb, "Peak GB": f"{peak_gb:.2f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
