"""Reporting leaks between a dataset's splits."""

import logging

from weedet_mm.data.issues import DataIssue
from weedet_mm.data.similarity.links import LinkKind
from weedet_mm.data.splitting.scenes import find_split_leaks
from weedet_mm.data.structures import SPLITS, AnnotatedDataset

LEAK_CAUSES = {
    LinkKind.IDENTICAL: "is identical to",
    LinkKind.COPY: "is a copy of",
    LinkKind.OVERLAP: "overlaps",
    LinkKind.SOURCE: "has, by its name, the same source image as",
    LinkKind.NEIGHBOUR: "is, by its name, the frame or tile next to",
}

logger = logging.getLogger(__name__)


def find_leak_issues(dataset: AnnotatedDataset) -> list[DataIssue]:
    """Return a "leak" issue for each val or test image that is linked to an earlier split."""
    issues = []
    for leak in find_split_leaks([dataset.splits.get(name, []) for name in SPLITS], dataset.root):
        path, seen_path = leak.image.path, leak.seen_image.path
        cause = "is also" if seen_path == path else f"{LEAK_CAUSES[leak.kind]} {seen_path}"
        split, seen_split = SPLITS[leak.split_index], SPLITS[leak.seen_split_index]
        issues.append(DataIssue("leak", path, f"this {split} image {cause} in {seen_split}"))
    return issues


def warn_of_leaks(dataset: AnnotatedDataset) -> None:
    """Log one warning if any val or test image shares a scene with another split."""
    if issues := find_leak_issues(dataset):
        logger.warning(
            f"The split leaks: {len({issue.file for issue in issues})} val or test images "
            f"share a scene with another split, such as {issues[0].file}. {issues[0].fix}"
        )
