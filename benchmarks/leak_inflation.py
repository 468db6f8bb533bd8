"""How much a random split inflates AP. Run it again to resume.

Two models are evaluated on the same val and test images of a random 8:1:1 split. One trains without
the images that share a scene with those. The other keeps them, and drops as many others instead.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import ROOT, print_table, run_python, train

from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.split_manifest import save_split
from weedet_mm.data.splitting.scenes import group_scenes

EPOCHS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    dataset = load_dataset(args.data, resplit=True)
    images, rows = dataset.images, []
    scene_ids = group_scenes(images, dataset.root)
    for seed in args.seeds:
        held_out_count = len(images) // 10
        order = np.random.default_rng(seed).permutation(len(images))
        test, val, pool = np.split(order, [held_out_count, 2 * held_out_count])
        is_leaked = np.isin(scene_ids[pool], scene_ids[order[: 2 * held_out_count]])
        leaked, others = pool[is_leaked], pool[~is_leaked]
        row: dict[str, object] = dict(Seed=seed)
        for name, subset in dict(clean=others, leaky=[*leaked, *others[len(leaked) :]]).items():
            root = args.work_dir / f"{name}{seed}"
            work_dir, indices = root / "run", dict(train=subset, val=val, test=test)
            splits = {split: [images[index] for index in indices[split]] for split in indices}
            if not (work_dir / "metrics.json").exists():
                result = replace(dataset, splits=splits)
                save_split(root, dataset.root, result, ReadOptions(), SplitOptions())
                train("YOLOv8n", root, work_dir, EPOCHS, "--seed", seed, "--resume")
                run_python(ROOT / "tools/test.py", work_dir / "config.py", work_dir / "best.pth")
            metrics = json.loads((work_dir / "metrics.json").read_text())
            row |= {f"{name} {key}": f"{100 * metrics[key]:.1f}" for key in ("mAP50", "mAP50_95")}
            row[f"{name} leaked"] = len(metrics["protocol"]["leaked_photos"])
        rows.append(row | {"Training images": len(others)})
    print_table(rows)


if __name__ == "__main__":
    main()
