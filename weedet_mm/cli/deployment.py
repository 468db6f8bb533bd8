"""`weedet export`, `weedet predict` and `weedet bench`. Running a bundle loads no torch."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from weedet_mm.cli.arguments import (
    READING_FLAG_HELP,
    add_max_crop_hits,
    add_reading_flags,
    add_roles,
    add_trusted_configs,
    parse_non_negative_int,
    parse_positive_int,
)
from weedet_mm.cli.formatting import format_bench, format_spraying
from weedet_mm.errors import UserError
from weedet_mm.upstream.environment import check_environment, check_opencv


def add_commands(commands: Any) -> None:
    """Add the three commands."""
    export = commands.add_parser("export", help="export and verify a bundle for deployment")
    export.add_argument("checkpoint", help="a checkpoint, its run, or sprig")
    export.add_argument(
        "--format", choices=("onnx", "openvino", "ncnn"), type=str.lower, required=True
    )
    export.add_argument("--out", type=Path, metavar="DIR", help="default: beside the checkpoint")
    export.add_argument(
        "--size", type=_parse_size, metavar="N|HxW", help="default: the trained size"
    )
    export.add_argument("--data", metavar="PATH", help="evaluate the export on this dataset")
    export.add_argument("--int8", action="store_true", help="quantize with the train split")
    export.add_argument("--dense", action="store_true", help="fixed shapes, as TensorRT prefers")
    add_roles(export)
    add_reading_flags(export)
    add_max_crop_hits(export)
    add_trusted_configs(export)
    export.set_defaults(run=_run_export)

    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", help="a bundle, a checkpoint, a run, or sprig (the shipped one)")
    shared.add_argument("--threshold", type=float, metavar="SCORE", help="default: the model's")
    shared.add_argument(
        "--tile",
        type=parse_non_negative_int,
        metavar="N",
        help="cut images into N px tiles; 0: none",
    )
    shared.add_argument("--device", help="cpu or cuda; for an ONNX bundle, tensorrt too")
    shared.add_argument("--threads", type=parse_positive_int, metavar="N")
    shared.add_argument("--precision", choices=("auto", "float32"), default="auto")
    shared.add_argument(
        "--per-class-nms",
        dest="class_agnostic",
        action="store_false",
        help="let one plant have boxes of several classes",
    )
    add_trusted_configs(shared)

    predict = commands.add_parser(
        "predict", parents=[shared], help="detect plants in images or video"
    )
    predict.add_argument("source", help="an image, a video, a directory, a URL, or a camera index")
    predict.add_argument("--out", type=Path, metavar="DIR", help="default: work_dirs/predict")
    predict.add_argument(
        "--save-labels", choices=("voc", "yolo", "coco"), help="write pseudo-labels"
    )
    predict.add_argument("--no-draw", dest="draw", action="store_false", help="draw no boxes")
    predict.add_argument(
        "--frames", type=parse_positive_int, metavar="N", help="stop after N frames"
    )
    predict.add_argument("--overwrite", action="store_true", help="replace results, never labels")
    predict.set_defaults(run=_run_predict)

    bench = commands.add_parser("bench", parents=[shared], help="measure each stage's latency")
    bench.add_argument("source", nargs="?", help="an image or a directory (default: synthetic)")
    bench.add_argument("--runs", type=parse_positive_int, default=200, metavar="N")
    bench.add_argument("--json", action="store_true", help="print the times as JSON")
    bench.set_defaults(run=_run_bench)


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX,](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"expected N or HxW, such as 480x640, got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _run_export(args: argparse.Namespace) -> None:
    check_environment()
    from weedet_mm.deploy.export.exporter import export
    from weedet_mm.runtime.bundle import load_bundle

    names = ("out", "size", "data", "int8", "dense", "max_crop_hits", "configs")
    options = {name: getattr(args, name) for name in names}
    flags = {name: getattr(args, name) for name in READING_FLAG_HELP}
    options["read_settings"] = {name: value for name, value in flags.items() if value}
    bundle_directory = export(args.checkpoint, args.format, roles=dict(args.roles), **options)
    if spraying := load_bundle(bundle_directory)[0].spraying:
        print(format_spraying(spraying))


def _load_detector(args: argparse.Namespace) -> Any:
    check_opencv()
    from weedet_mm.deploy.inference.model_factory import open_model

    names = ("threshold", "tile", "device", "threads", "precision", "configs", "class_agnostic")
    return open_model(args.model, **{name: getattr(args, name) for name in names})


def _run_predict(args: argparse.Namespace) -> None:
    detector = _load_detector(args)
    from weedet_mm.deploy.inference.predict import predict
    from weedet_mm.utils.fileio import find_unused_path

    output_directory = args.out or find_unused_path(Path("work_dirs/predict"))
    options = (args.draw, args.save_labels, args.frames, args.overwrite)
    summary = predict(detector, args.source, output_directory, *options)
    if summary.frames:
        print(f"In {summary.frames} images or frames, at score threshold {detector.threshold:g}:")
        print(*(f"{count:9}  {name}" for name, count in summary.counts.items()), sep="\n")
        print(f"The results are in {output_directory}")
    if failures := summary.failures:
        raise UserError(
            f"{len(failures)} inputs were not read completely. The first: {failures[0]}"
        )


def _run_bench(args: argparse.Namespace) -> None:
    detector = _load_detector(args)
    from weedet_mm.deploy.inference.benchmark import benchmark_detector

    timings = benchmark_detector(detector, args.source, args.runs)
    table = f"{format_bench(timings)}\nThe network computes in {timings['inference_precision']}."
    print(json.dumps(timings, indent=1) if args.json else table)
