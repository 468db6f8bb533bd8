"""The network's time with each rewrite disabled, for `inference.py`."""

import random
import tempfile
import time
from itertools import cycle, takewhile
from pathlib import Path

import numpy as np
from measure import time_call

from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.deploy.export.converters import save_network
from weedet_mm.deploy.export.network import CandidateNetwork, Network, UltralyticsNetwork
from weedet_mm.deploy.export.rewrites import REWRITES
from weedet_mm.runtime.backends import BackendOptions, load_network
from weedet_mm.runtime.bundle import NETWORK_FILES
from weedet_mm.runtime.images import letterbox_image, load_image

SECONDS_PER_BACKEND = 30


def time_rewrites(
    checkpoints: dict[str, Path], image_paths: list[str], size: int, threshold: float
) -> list[dict]:
    """Return one row per model and disabled rewrite, with its slowdown on each backend."""
    inputs = [letterbox_image(load_image(Path(path))[0], size)[0] for path in image_paths]
    rows = []
    for name, checkpoint in checkpoints.items():
        model = load_model(checkpoint, device="cpu").model
        layers = str(Network(model, (size, size)))
        cases = {
            "nothing": (CandidateNetwork, REWRITES),
            "boxes at candidates only": (Network, REWRITES),
        }
        for rewrite in REWRITES:
            others = [other for other in REWRITES if other is not rewrite]
            if str(Network(model, (size, size), others)) != layers:
                cases[rewrite.__name__] = (CandidateNetwork, others)
        table = {case: {"Model": name, "Disabled": case} for case in cases}
        for format in NETWORK_FILES:
            networks, is_ncnn = {}, format == "ncnn"
            for case, (network_class, rewrites) in cases.items():
                if not is_ncnn or network_class is CandidateNetwork:
                    network_class = UltralyticsNetwork if is_ncnn else network_class
                    network = network_class(model, (size, size), rewrites)
                    networks[case] = _compile_network(network, format)
            times = _time_networks(networks, inputs, threshold)
            for case, row in table.items():
                row[format] = times.get(case, "-")
        rows += table.values()
    return rows


def _compile_network(network: Network, format: str):
    with tempfile.TemporaryDirectory() as directory:
        save_network(network, format, Path(directory))
        files = [Path(directory, name).read_bytes() for name in NETWORK_FILES[format]]
    return load_network(format, files, BackendOptions(precision="float32"))


def _time_networks(networks: dict, inputs: list, threshold: float) -> dict[str, str]:
    """Time per image in random order, and report paired ratios, since a machine's speed drifts."""
    times_ms: dict[str, list[float]] = {case: [] for case in networks}
    rng, deadline = random.Random(0), time.perf_counter() + SECONDS_PER_BACKEND
    for input_image in takewhile(lambda _: time.perf_counter() < deadline, cycle(inputs)):
        for case in rng.sample(list(networks), len(networks)):
            times_ms[case].append(time_call(networks[case], input_image, threshold)[0])
    reference_ms = times_ms.pop("nothing")
    changes = {case: np.median(np.divide(ms, reference_ms)) - 1 for case, ms in times_ms.items()}
    cells = {case: f"{change:+.0%}" for case, change in changes.items()}
    return cells | {"nothing": f"{np.median(reference_ms):.1f} ms"}
