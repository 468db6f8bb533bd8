"""Train a model of Ultralytics' with its default recipe and write its detections as COCO results.

Needs only Ultralytics, so it can run in a separate environment.
"""

import argparse
import itertools
import json
import os
import shutil
import time
from collections import defaultdict
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "1"  # read on import; stops its usage reports and downloads

import torch
from ultralytics import YOLO


def write_yolo_copy(coco_root: Path, yolo_root: Path) -> None:
    """Copy the train and val splits into the layout that Ultralytics reads."""
    for split in ("train", "val"):
        coco = json.loads((coco_root / "annotations" / f"{split}.json").read_bytes())
        label_by_id = {category["id"]: label for label, category in enumerate(coco["categories"])}
        boxes = defaultdict(list)
        for annotation in coco["annotations"]:
            boxes[annotation["image_id"]].append(annotation)
        for kind in ("images", "labels"):
            (yolo_root / kind / split).mkdir(parents=True, exist_ok=True)
        for image in coco["images"]:
            name, width, height = Path(image["file_name"]), image["width"], image["height"]
            shutil.copyfile(coco_root / "images" / name, yolo_root / "images" / split / name)
            rows = []
            for annotation in boxes[image["id"]]:
                x, y, w, h = annotation["bbox"]
                box = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
                rows.append(" ".join(map(str, (label_by_id[annotation["category_id"]], *box))))
            (yolo_root / "labels" / split / name.with_suffix(".txt")).write_text("\n".join(rows))
    names = [category["name"] for category in coco["categories"]]
    description = dict(path=str(yolo_root), train="images/train", val="images/val", names=names)
    (yolo_root / "data.yaml").write_text(json.dumps(description))


def predict_split(weights: Path, coco_root: Path, split: str, size: int) -> list[dict]:
    """Return the detections in `split` as COCO results."""
    coco = json.loads((coco_root / "annotations" / f"{split}.json").read_bytes())
    model, rows = YOLO(weights), []
    for image in coco["images"]:
        image_path = coco_root / "images" / image["file_name"]
        (result,) = model.predict(image_path, imgsz=size, conf=0.001, iou=0.7, verbose=False)
        for x1, y1, x2, y2, score, label in result.boxes.data.tolist():
            category = coco["categories"][int(label)]["id"]
            box = [x1, y1, x2 - x1, y2 - y1]
            image_keys = dict(image_id=image["id"], file_name=image["file_name"])
            rows.append(dict(image_keys, category_id=category, bbox=box, score=score))
    return rows


def train(args: argparse.Namespace, work_dir: Path) -> None:
    """Train, and write each epoch's duration to seconds.json."""
    timestamps: list[float] = []

    def record_timestamp(trainer: object) -> None:
        timestamps.append(time.perf_counter())
        print("epoch mark")

    last_checkpoint, threads = work_dir / "run/weights/last.pt", torch.get_num_threads()
    resume = args.resume and last_checkpoint.exists()
    model = YOLO(last_checkpoint if resume else f"{args.model}.yaml")
    # It would otherwise leave one core unused.
    model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(threads))
    if args.channels_last:
        options = dict(memory_format=torch.channels_last)
        model.add_callback("on_train_start", lambda trainer: trainer.model.to(**options))
    model.add_callback("on_train_start", record_timestamp)
    model.add_callback("on_fit_epoch_end", record_timestamp)
    model.train(
        data=work_dir / "data/data.yaml",
        epochs=args.epochs,
        imgsz=args.size,
        batch=args.batch,
        seed=args.seed,
        close_mosaic=args.close_mosaic,
        device=args.device,
        cache="ram",
        pretrained=False,
        plots=False,
        project=work_dir,
        name="run",
        exist_ok=True,
        resume=resume,
    )
    seconds = [after - before for before, after in itertools.pairwise(timestamps)]
    # The callback fires once more for the closing validation, which is not an epoch.
    (work_dir / "seconds.json").write_text(json.dumps(seconds[: args.epochs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a COCO directory")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument("--model", default="yolov8n")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--close-mosaic", type=int, default=10, help="Ultralytics' default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time-only", action="store_true", help="write no detections")
    parser.add_argument(
        "--channels-last", action="store_true", help="same results, faster; the default on GPUs"
    )
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--copy-only", action="store_true", help="prepare the data, and stop")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    args = parser.parse_args()
    work_dir = args.work_dir.resolve()
    if not (work_dir / "data/data.yaml").exists():
        write_yolo_copy(args.data, work_dir / "data")
    if args.copy_only:
        return
    if not (args.resume and (work_dir / "seconds.json").exists()):
        train(args, work_dir)
    if not args.time_only:
        for split in ("val", "test"):
            rows = predict_split(
                work_dir / "run" / "weights" / "best.pt", args.data, split, args.size
            )
            (work_dir / f"{split}_predictions.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
