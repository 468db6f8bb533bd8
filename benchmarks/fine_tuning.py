"""Sprig on 50 annotated images of a dataset: pretrained on other datasets, and from scratch.

Each seed samples different images. The last epoch is evaluated, since such a user has no val split
to select by. Run it again to resume.
"""

import argparse
import json
import random
import shutil
from itertools import product
from pathlib import Path

from measure import print_table
from scored_runs import INPUT_SIZES, convert_to_coco, get_role, summarize_runs, train_and_evaluate

IMAGE_COUNT = 50


def sample_training_subset(data: Path, seed: int, output_directory: Path) -> Path:
    """Copy the dataset, with annotations for only `IMAGE_COUNT` of its training images."""
    directory = output_directory / f"few_{seed}" / data.name
    if not directory.exists():
        coco = json.loads((data / "annotations/train.json").read_bytes())
        coco["images"] = random.Random(seed).sample(coco["images"], IMAGE_COUNT)
        image_ids = {image["id"] for image in coco["images"]}
        coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in image_ids]
        partial = shutil.copytree(data, directory.with_name("partial"), dirs_exist_ok=True)
        (partial / "annotations/train.json").write_text(json.dumps(coco))
        partial.rename(directory)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets_root", type=Path, help="contains the dataset")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument("--set", dest="dataset", choices=INPUT_SIZES, required=True)
    parser.add_argument("--init", type=Path, required=True, help="Sprig, trained on other datasets")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, nargs="+", default=[40, 100])
    args = parser.parse_args()
    data = convert_to_coco(args.datasets_root, args.dataset, args.work_dir)
    categories = json.loads((data / "annotations/train.json").read_bytes())["categories"]
    names = [category["name"] for category in categories]
    flags = ["--roles", *(f"{name}={get_role(name)}" for name in names)]
    init_flags = dict(scratch=[], weights=["--init", args.init.resolve()])
    rows = []
    for epochs, (init_name, init) in product(args.epochs, init_flags.items()):
        options = [*flags, *init, "--resume", "--cfg-options", f"train_cfg.val_interval={epochs}"]
        runs = []
        for seed in args.seeds:
            subset = sample_training_subset(data, seed, args.work_dir)
            directory = subset.with_name(f"{args.dataset}_{init_name}_{epochs}")
            arguments = ("Sprig", subset, epochs, directory, "--seed", seed, *options)
            runs.append(train_and_evaluate(*arguments)[0])
        row = {"Dataset": args.dataset, "Epochs": epochs, "From": init_name}
        rows.append(row | summarize_runs(runs))
    print_table(rows)


if __name__ == "__main__":
    main()
