"""Parameters, GFLOPs, file size and latency of the models in some study files, with no training.

Latency is PyTorch's, in float32 at batch 1, from a letterboxed image to scores. The weights are
random, so no box reaches NMS. The models are timed in rounds. Nothing else may run meanwhile.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from measure import print_table
from mmengine import init_default_scope

from weedet_mm.checkpoint.format import save_checkpoint
from weedet_mm.checkpoint.model_loader import LoadedModel, move_model_to_device
from weedet_mm.config.resolver import resolve_model
from weedet_mm.deploy.inference.checkpoint_detector import CheckpointDetector
from weedet_mm.device import keep_freed_memory, select_device
from weedet_mm.engine import load_config
from weedet_mm.evaluation import complexity
from weedet_mm.registry import MODELS
from weedet_mm.study.definition.study_file import load_study

SIZE, ROUND_COUNT = 640, 5


class ModelProfile:
    """An untrained model's complexity as table cells, and its latency in each round."""

    def __init__(self, config: Path, num_classes: int, device: str | None) -> None:
        cfg = load_config(config)
        resolve_model(cfg.model, num_classes, SIZE)
        model = move_model_to_device(MODELS.build(cfg.model), select_device(device))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "weights")
            save_checkpoint(path, dict(state_dict=model.state_dict()))
            megabytes = path.stat().st_size / 1e6
        classes = list(map(str, range(num_classes)))
        untrained = LoadedModel(config, model, classes, {}, SIZE, None, 1.0, {})
        self.model = CheckpointDetector(untrained).model
        self.batch = untrained.build_batch([np.full((SIZE, SIZE, 3), 114, np.uint8)])
        self.cells = {
            "Parameters, M": f"{complexity.count_parameters(model) / 1e6:.2f}",
            "GFLOPs": f"{complexity.count_gflops(self.model, self.batch):.1f}",
            "MB": f"{megabytes:.1f}",
        }
        self.latencies_ms: list[float] = []

    def time_round(self) -> None:
        latency_ms = complexity.measure_latency_ms(self.model, [self.batch], warmup_runs=0)
        self.latencies_ms.append(latency_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", type=Path, nargs="+")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--device")
    args = parser.parse_args()
    init_default_scope("weedet_mm")
    keep_freed_memory()
    configs = {row.name: row.config for path in args.studies for row in load_study(path).rows}
    models = {name: ModelProfile(path, args.classes, args.device) for name, path in configs.items()}
    for _ in range(ROUND_COUNT):
        for model in models.values():
            model.time_round()
    rows = [
        {"Model": name, **model.cells, "ms": f"{median(model.latencies_ms):.0f}"}
        for name, model in models.items()
    ]
    print_table(rows)


if __name__ == "__main__":
    main()
