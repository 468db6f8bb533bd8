"""`weedet data check`, `split`, `expand` and `convert`. None of them loads torch."""

import argparse
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from weedet_mm.cli.arguments import add_reading_flags, add_roles, parse_pair
from weedet_mm.cli.formatting import format_check, format_splits
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.upstream.environment import check_install

FORMATS = ("coco", "voc", "yolo")


def add_commands(commands: Any) -> None:
    """Add `data` and its four subcommands."""
    data = commands.add_parser("data", help="check, split, expand or convert a dataset")
    subcommands = data.add_subparsers(title="commands", metavar="COMMAND", required=True)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("path", type=Path, help="a directory, a data.yaml or a COCO file")
    shared.add_argument("--classes", nargs="+", metavar="NAME", help="keep these, in this order")
    options: dict[str, Any] = dict(nargs="+", action="extend", type=parse_pair, default=[])
    shared.add_argument("--rename", metavar="OLD=NEW", help="rename or merge classes", **options)
    add_roles(shared)
    add_reading_flags(shared)

    def add_subcommand(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        parser = subcommands.add_parser(name, parents=[shared], help=summary, description=summary)
        parser.add_argument("--out", type=Path, metavar="DIR", required=name != "check")
        parser.set_defaults(run=run)
        return parser

    check = add_subcommand(
        "check", _run_check, "list data issues; with --out, plot charts and samples"
    )
    check.add_argument("--json", action="store_true", help="print the report as JSON")

    split = add_subcommand(
        "split", _run_split, "make a train, val and test split that does not leak"
    )
    split.add_argument("--ratios", type=_parse_ratios, default="8:1:1", metavar="8:1:1")
    split.add_argument("--seed", type=int, default=0, metavar="N")
    split.add_argument(
        "--group-by",
        metavar="folder|REGEX",
        help="also keep together images in one directory, or whose names give the same match",
    )
    split.add_argument("--in-sequence", action="store_true", help="split each class in name order")
    split.add_argument("--overwrite", action="store_true", help="replace the split in DIR")

    expand = add_subcommand(
        "expand", _run_expand, "augment training images offline: rotate, flip, add noise"
    )
    expand.add_argument("--format", choices=FORMATS, default="coco")
    expand.add_argument("--seed", type=int, default=0, metavar="N")

    convert = add_subcommand("convert", _run_convert, "write the dataset in another format")
    convert.add_argument("--format", "--to", choices=FORMATS, required=True)


def _parse_ratios(text: str) -> tuple[float, ...]:
    try:
        ratios = tuple(map(float, re.split("[:/,]", text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ratios such as 8:1:1, got {text!r}") from None
    return (*ratios, 0) if len(ratios) == 2 else ratios


def _build_read_options(args: argparse.Namespace) -> ReadOptions:
    check_install()
    values = {option.name: getattr(args, option.name) for option in fields(ReadOptions)}
    values.update(rename=dict(args.rename), roles=dict(args.roles))
    return ReadOptions(**values)


def _run_check(args: argparse.Namespace) -> int:
    options = _build_read_options(args)
    from weedet_mm.data.commands import check_dataset

    report = check_dataset(args.path, options, args.out)
    print(json.dumps(report, indent=1) if args.json else format_check(report))
    if args.out and not args.json:
        print(f"The charts and samples are in {args.out}")
    return int(any(issue["severity"] == "error" for issue in report["faults"]))


def _run_split(args: argparse.Namespace) -> None:
    options = _build_read_options(args)
    from weedet_mm.data.commands import split_dataset

    split_options = SplitOptions(args.ratios, args.seed, args.group_by, args.in_sequence)
    dataset = split_dataset(args.path, args.out, options, split_options, args.overwrite)
    print(format_splits(dataset))
    print(f"Train on it with --data {args.out}")


def _run_expand(args: argparse.Namespace) -> None:
    options = _build_read_options(args)
    from weedet_mm.data.commands import expand_dataset

    counts = expand_dataset(args.path, args.out, options, args.format, args.seed)
    _print_image_counts(counts, args.out)


def _run_convert(args: argparse.Namespace) -> None:
    options = _build_read_options(args)
    from weedet_mm.data.commands import convert_dataset

    _print_image_counts(convert_dataset(args.path, args.out, options, args.format), args.out)


def _print_image_counts(image_counts: dict[str, int], output_directory: Path) -> None:
    counts = ", ".join(f"{count} {split}" for split, count in image_counts.items())
    print(f"Wrote {counts} images in {output_directory}")
