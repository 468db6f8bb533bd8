"""Unreviewed pseudo-labels may be trained on. They are never val, test or background."""

from weedet_mm.data.issues import DataIssue
from weedet_mm.data.loading.annotation_index import AnnotationIndex
from weedet_mm.data.loading.predefined_splits import Splits


def select_pseudo_labels(annotations: AnnotationIndex, splits: Splits) -> None:
    """Report each pseudo-labelled image, and remove the unusable ones from `annotations.labels`.

    Args:
        splits: The predefined splits that will be used.
    """
    held_out = {*splits.get("val", ()), *splits.get("test", ())}
    for image, candidates in list(annotations.labels.items()):
        if reviewed := [labels for labels in candidates if not labels.has_pseudo_labels]:
            annotations.labels[image] = reviewed
            continue
        outcome = "only trained on"
        if image in held_out or not candidates[0].boxes:
            outcome = "left out of val and test" if image in held_out else "empty, so left out"
            del annotations.labels[image]
        message = f"the labels of {image.name} are a model's and unreviewed: {outcome}"
        annotations.issues.append(DataIssue("pseudo_label", candidates[0].source, message))
