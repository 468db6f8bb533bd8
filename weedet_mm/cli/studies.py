"""`weedet study`, `weedet report` and `weedet explain`."""

import argparse
from pathlib import Path
from typing import Any

from weedet_mm.cli.arguments import add_trusted_configs, parse_positive_int
from weedet_mm.cli.formatting import format_table
from weedet_mm.errors import UserError
from weedet_mm.upstream.environment import check_environment, check_install

STUDY_FLAG_NAMES = ("data", "size", "epochs", "batch", "seeds", "tags", "pretrained", "device")


def add_commands(commands: Any) -> None:
    """Add the three commands. A flag in `STUDY_FLAG_NAMES` overrides the study file's value."""
    study = commands.add_parser("study", help="train and compare models, and write a report")
    study.add_argument("file", type=Path, help="a YAML file: data, size, epochs, seeds and models")
    study.add_argument("--out", type=Path, metavar="DIR", required=True, help="reuse it to resume")
    study.add_argument("--dry-run", action="store_true", help="only estimate the time")
    study.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="maximum concurrent runs"
    )
    overrides = study.add_argument_group("overrides of the study file")
    overrides.add_argument("--data", metavar="PATH")
    for name in ("--size", "--epochs", "--batch"):
        overrides.add_argument(name, type=parse_positive_int, metavar="N")
    overrides.add_argument(
        "--seeds", type=parse_positive_int, metavar="N", help="use seeds 0 to N-1"
    )
    overrides.add_argument("--tags", metavar="CSV", help="image tags, such as near and far")
    overrides.add_argument(
        "--pretrained", action="store_true", default=None, help="ImageNet backbones"
    )
    overrides.add_argument(
        "--device", help="cpu, cuda or cuda:N (default: every GPU, if there is one)"
    )
    study.set_defaults(run=_run_study)

    report = commands.add_parser("report", help="write a study's tables and charts")
    report.add_argument("results", type=Path, help="a study's results.json")
    report.add_argument("--out", type=Path, metavar="DIR", required=True)
    report.set_defaults(run=_run_report)

    explain = commands.add_parser("explain", help="plot Grad-CAM heat maps for an image")
    explain.add_argument("checkpoints", nargs="+", metavar="MODEL", help="a checkpoint, or its run")
    explain.add_argument("image", type=Path)
    explain.add_argument("--out", type=Path, metavar="FILE", required=True, help="a .png or .pdf")
    explain.add_argument("--class", dest="class_name", metavar="NAME", help="default: top-scoring")
    explain.add_argument(
        "--detection",
        type=parse_positive_int,
        metavar="N",
        help="the first model's Nth highest-scoring detection",
    )
    explain.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_trusted_configs(explain)
    explain.set_defaults(run=_run_explain)


def _run_study(args: argparse.Namespace) -> None:
    check_environment()
    from weedet_mm.study.job import estimate_study, run_study
    from weedet_mm.study.report.footnotes import build_footnotes
    from weedet_mm.study.report.tables import Tables

    overrides = {key: getattr(args, key) for key in STUDY_FLAG_NAMES}
    if args.dry_run:
        estimate_study(args.file, args.out, overrides, args.workers)
        return
    results = run_study(args.file, args.out, overrides, args.workers)
    for table in Tables(results, build_footnotes(results)):
        if table.name in ("accuracy", "differences"):
            print(f"\n{format_table(table)}")
    if failures := results["failures"]:
        names = ", ".join(dict.fromkeys(failure["name"] for failure in failures))
        raise UserError(f"Runs of {names} failed. Rerun the command to retry them.")


def _run_report(args: argparse.Namespace) -> None:
    check_install()
    from weedet_mm.study.report.writer import rebuild_report

    rebuild_report(args.results, args.out)


def _run_explain(args: argparse.Namespace) -> None:
    check_environment()
    from weedet_mm.explain.command import explain

    target = (args.class_name, args.detection)
    explain(args.checkpoints, args.image, args.out, *target, args.configs, args.device)
    print(f"Wrote {args.out}")
