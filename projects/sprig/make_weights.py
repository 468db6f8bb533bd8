"""Train the shipped Sprig on the three public datasets, and write its checkpoint and bundle.

Run it again to resume. Copy OUT/sprig/* into weedet_mm/weights/sprig/, and update its README.
"""

import argparse
from pathlib import Path

from weedet_mm.checkpoint.format import BEST_CHECKPOINT, load_checkpoint, save_checkpoint
from weedet_mm.config.resolver import iter_sections
from weedet_mm.data.commands import convert_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.deploy.export.exporter import export
from weedet_mm.device import keep_freed_memory
from weedet_mm.engine import train

CLASS_RENAMES = dict(
    soy=dict(soy_plant="crop", caruru_weed="weed", grassy_weed="weed"), sesame={}, seedlings={}
)
POOLED_DATASET = "soy+sesame+seedlings"


def save_without_paths(source: Path, target: Path) -> None:
    """Copy a checkpoint, replacing the local paths in its metadata."""
    checkpoint = load_checkpoint(source)
    for section in iter_sections(checkpoint["meta"]["settings"]):
        section.update(dict.fromkeys(section.keys() & {"data", "data_root"}, POOLED_DATASET))
    del checkpoint["meta"]["settings"]["work_dir"]
    checkpoint["meta"]["images"]["root"] = POOLED_DATASET
    save_checkpoint(target, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets_root", type=Path, help="contains soy/, sesame/ and seedlings/")
    parser.add_argument("--out", dest="output_directory", metavar="OUT", type=Path, required=True)
    args = parser.parse_args()
    data = args.output_directory / POOLED_DATASET
    for name, rename in CLASS_RENAMES.items():
        if not (data / name).exists():
            options = ReadOptions(rename=rename)
            convert_dataset(args.datasets_root / name, data / name, options, "coco")
    work_dir = args.output_directory / "run"
    settings = dict(data=str(data), size=512, epochs=40, work_dir=str(work_dir))
    keep_freed_memory()
    train("weedet_mm::sprig/sprig.py", settings, resume=True)
    bundle_directory = export(work_dir, "onnx", args.output_directory / "sprig", data=data)
    save_without_paths(work_dir / BEST_CHECKPOINT, bundle_directory / BEST_CHECKPOINT)


if __name__ == "__main__":
    main()
