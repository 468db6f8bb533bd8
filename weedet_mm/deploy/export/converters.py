"""Converting a `Network` to each backend's files."""

import errno
import io
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from weedet_mm.deploy.export.network import Network
from weedet_mm.errors import UserError
from weedet_mm.runtime.backends import import_without_telemetry
from weedet_mm.runtime.bundle import NETWORK_FILES
from weedet_mm.utils.fileio import attribute_errors_to

OPSET = 17
# A level's nodes except its dense convs. INT8 would round box coordinates to several pixels.
DECODING_NODES = r"/levels\.\d+/(?!class_branch|box_branch).*"


def save_network(
    network: Network,
    format: str,
    directory: Path,
    calibration: Sequence[dict[str, np.ndarray]] = (),
) -> None:
    """Write `network` to `directory`. With `calibration` inputs, quantise its convs to INT8."""
    paths = [directory / name for name in NETWORK_FILES[format]]
    with warnings.catch_warnings(action="ignore"):  # tracer warnings; the result is verified
        try:
            with _SumsAsMeans() if format == "ncnn" else nullcontext():
                graph = _export_onnx(network)
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"This model does not convert to ONNX: {error}"[:400]) from error
    if format == "ncnn":
        _write_ncnn(graph, *paths)
        return
    if calibration:
        simplified = _simplify_graph(graph)
        if format == "onnx":  # OpenVINO's is quantised once it is converted
            simplified = _quantise_model(simplified, calibration)
        graph = simplified.SerializeToString()
    if format == "onnx":
        paths[0].write_bytes(graph)
        return
    ov = import_without_telemetry("openvino")
    model = ov.convert_model(io.BytesIO(graph))  # folds constants, as loading would
    model = _quantise_model(model, calibration) if calibration else model
    try:
        ov.save_model(model, paths[0], compress_to_fp16=False)
    except RuntimeError as error:  # its streams give no cause
        raise OSError(errno.EIO, "OpenVINO cannot write its files. The disk may be full") from error


def _export_onnx(network: Network) -> bytes:
    torch.onnx.export(
        network,
        network.build_example_inputs(),
        file := io.BytesIO(),  # type: ignore[arg-type]
        input_names=list(network.input_names),
        output_names=list(network.output_names),
        dynamic_axes={name: {0: "cells"} for name in network.output_names},
        opset_version=OPSET,
        dynamo=False,  # tracing takes a second, and torch.export about twenty
    )
    return file.getvalue()


def _simplify_graph(graph: bytes) -> Any:
    """Simplify for NNCF. Without INT8, this would double the export time and gain no speed."""
    import_without_telemetry("onnxruntime")  # onnxslim would import it
    onnxslim, onnx = map(import_without_telemetry, ("onnxslim", "onnx"))
    return onnxslim.slim(onnx.load_from_string(graph))


def _quantise_model(model: Any, calibration: Sequence[dict[str, np.ndarray]]) -> Any:
    nncf = import_without_telemetry("nncf")
    return nncf.quantize(
        model,
        nncf.Dataset(calibration),
        preset=nncf.QuantizationPreset.MIXED,  # SiLU's outputs are asymmetric
        subset_size=len(calibration),
        ignored_scope=nncf.Scope(patterns=[DECODING_NODES]),
    )


class _SumsAsMeans(TorchFunctionMode):
    """PNNX loses the axes of an ONNX sum, and keeps those of a mean."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.sum, torch.Tensor.sum) and args[0].is_floating_point():
            element_count = int(args[0].numel()) // int(result.numel())
            return torch.mean(*args, **kwargs or {}) * element_count
        return result


def _write_ncnn(graph: bytes, param_path: Path, weights_path: Path) -> None:
    # PNNX's Python wrapper would run the script that it generates, and leave debug files behind.
    command = [import_without_telemetry("pnnx").EXEC_PATH, "model.onnx", "fp16=0"]
    with tempfile.TemporaryDirectory() as directory:
        with attribute_errors_to(Path(directory).parent):
            Path(directory, "model.onnx").write_bytes(graph)
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
        if process.returncode:
            cause = process.stderr[-300:].strip()
            raise UserError(f"PNNX cannot convert this model for NCNN: {cause}")
        for path in (param_path, weights_path):
            path.write_bytes(Path(directory, path.name).read_bytes())
