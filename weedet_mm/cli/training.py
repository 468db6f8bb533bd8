"""`weedet train`, `weedet test` and `weedet demo`."""

import argparse
import os
from pathlib import Path
from typing import Any

from weedet_mm.cli.arguments import (
    add_max_crop_hits,
    add_reading_flags,
    add_roles,
)
from weedet_mm.cli.formatting import format_metrics
from weedet_mm.errors import UserError
from weedet_mm.upstream import check_environment


def add_commands(commands: Any) -> None:
    """Add the three commands. A flag whose `dest` is in `SETTINGS` overrides that setting."""
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("config", help="a config file, or a packaged one: weedet_mm::rvdr/rvdr.py")
    shared.add_argument("--data", metavar="PATH", help="the annotated dataset")
    shared.add_argument("--size", type=int, metavar="N", help="the network's input size, in pixels")
    shared.add_argument("--tile", type=int, metavar="N", help="cut images into N px tiles")
    shared.add_argument("--batch", type=int, metavar="N", help="images per batch")
    shared.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    shared.add_argument(
        "--launcher", choices=("none", "pytorch"), default="none", help="pytorch: under torchrun"
    )
    shared.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override any setting, as in optim_wrapper.optimizer.lr=0.001",
    )

    add_roles(shared)
    add_reading_flags(shared)

    train = commands.add_parser("train", parents=[shared], help="train a config")
    train.add_argument("--epochs", type=int, metavar="N")
    train.add_argument("--seed", type=int, metavar="N")
    train.add_argument(
        "--patience", type=int, metavar="N", help="stop after N epochs with no gain on val"
    )
    train.add_argument("--tensorboard", action="store_true", default=None, help="also log to it")
    start = train.add_mutually_exclusive_group()
    start.add_argument(
        "--init",
        dest="load_from",
        metavar="CHECKPOINT",
        help="starting weights: a file, a run, or sprig",
    )
    start.add_argument(
        "--pretrained", action="store_true", default=None, help="fetch an ImageNet backbone"
    )
    train.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<config name>")
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in DIR")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    train.set_defaults(run=_run_train)

    test = commands.add_parser("test", parents=[shared], help="evaluate a checkpoint")
    test.add_argument("checkpoint")
    test.add_argument("--split", choices=("train", "val", "test"), default="test")
    test.add_argument("--work-dir", metavar="DIR", help="default: the checkpoint's directory")
    add_max_crop_hits(test)
    test.set_defaults(run=_run_test)

    demo = commands.add_parser("demo", help="train and test RVDR-YOLOv8 on a generated field")
    demo.add_argument("--work-dir", type=Path, metavar="DIR", help="default: work_dirs/demo")
    demo.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    demo.set_defaults(run=_run_demo)


def _parse_overrides(args: argparse.Namespace) -> dict[str, Any]:
    from mmengine import DictAction

    from weedet_mm.config.settings import SETTINGS

    parsed = argparse.Namespace()
    try:
        DictAction([], "options")(None, parsed, args.cfg_options)
    except (ValueError, AssertionError) as error:
        raise UserError(f"--cfg-options takes KEY=VALUE pairs, not {args.cfg_options}.") from error
    flags = {name: value for name, value in vars(args).items() if name in SETTINGS}
    flags |= dict(roles=dict(args.roles) or None, resume=None)  # `train` takes `resume` itself
    return parsed.options | {key: value for key, value in flags.items() if value is not None}


def _prepare_process() -> None:
    check_environment()
    from weedet_mm.device import keep_freed_memory

    keep_freed_memory()


def _run_train(args: argparse.Namespace) -> None:
    _prepare_process()
    from weedet_mm.engine import train

    train(args.config, _parse_overrides(args), args.resume, args.overwrite, args.launcher)


def _run_test(args: argparse.Namespace) -> None:
    _prepare_process()
    from weedet_mm.engine import evaluate

    metrics = evaluate(
        args.config,
        args.checkpoint,
        _parse_overrides(args),
        args.split,
        args.work_dir,
        args.launcher,
    )
    if args.launcher == "none" or os.environ["RANK"] == "0":
        print(format_metrics(metrics))


def _run_demo(args: argparse.Namespace) -> None:
    _prepare_process()
    from weedet_mm.engine.demo import run_demo

    print(format_metrics(run_demo(args.work_dir, args.overwrite)))
