"""Peak memory and time of RVDR's training step, with the reversible backward and without."""

import timeit
from itertools import accumulate, product
from statistics import median

import torch
from measure import print_table
from mmengine import init_default_scope

from weedet_mm.checkpoint.model_loader import move_model_to_device
from weedet_mm.config.resolver import resolve_model
from weedet_mm.device import keep_freed_memory
from weedet_mm.engine import load_config
from weedet_mm.registry import MODELS

BATCH_SIZE, SIZE = 8, 640


def measure_training_step(num_columns: int, reversible: bool) -> dict[str, object]:
    """Return one table row: the peak memory and median time of a forward and backward pass."""
    cfg = load_config("weedet_mm::rvdr/rvdr.py")
    cfg.model.backbone.update(num_columns=num_columns, reversible=reversible)
    resolve_model(cfg.model, 12, 640)
    model = move_model_to_device(MODELS.build(cfg.model), torch.device("cpu"))
    images = torch.rand(BATCH_SIZE, 3, SIZE, SIZE)
    gt_boxes = torch.tensor([[0.0, 1, 20, 20, 200, 200]])
    ground_truth = dict(bboxes_labels=gt_boxes, img_metas=[{}] * BATCH_SIZE)

    def run_step() -> None:
        sum(model.loss(images, ground_truth).values()).backward()

    seconds = median(timeit.repeat(run_step, number=1, repeat=9)[2:])
    with torch.profiler.profile(profile_memory=True) as profile:
        run_step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return {
        "Columns": num_columns,
        "Reversible": reversible,
        "Peak MB": round(peak_bytes / 1e6),
        "Seconds": f"{seconds:.2f}",
    }


if __name__ == "__main__":
    init_default_scope("weedet_mm")
    keep_freed_memory()
    print_table([measure_training_step(*case) for case in product((2, 4), (False, True))])
