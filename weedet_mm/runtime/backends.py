"""The inference backends, each a function from a letterboxed image to boxes and class scores."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import cv2
import numpy as np

from weedet_mm.errors import UserError

PACKAGES = dict(onnx="onnxruntime", openvino="openvino", ncnn="ncnn")
PROVIDERS = dict(
    cpu=["CPUExecutionProvider"],
    cuda=["CUDAExecutionProvider", "CPUExecutionProvider"],
    tensorrt=["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"],
)
PROVIDER_OPTIONS = dict(CUDAExecutionProvider=dict(use_tf32="0"))  # TF32 has a 10-bit mantissa
PRECISIONS = ("auto", "float32")
OPENVINO_TYPES = dict(f32="float32", bf16="bfloat16", f16="float16")
IMAGE, THRESHOLD, BOXES, SCORES = "image", "threshold", "boxes", "scores"

# (n, 4) xyxy boxes and (n, classes) scores: every anchor point above the threshold, in grid order.
Outputs = tuple[np.ndarray, np.ndarray]
Network = Callable[[np.ndarray, float], Outputs]  # of (height, width, 3) uint8 BGR and a threshold


@dataclass(frozen=True)
class BackendOptions:
    """The `Detector` arguments that configure the backend."""

    provider: str = "cpu"
    threads: int | None = None
    precision: str = "auto"


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, by its affinity mask and cgroup."""
    return cv2.getNumberOfCPUs()  # Python 3.11 has no `os.process_cpu_count`


def import_without_telemetry(package: str) -> Any:
    """Import `package` with telemetry off: OpenVINO, NNCF and ONNX Runtime start it on import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise UserError(f"{package} is not installed. Run: pip install {package}") from error


def load_network(format: str, blobs: list[bytes], options: BackendOptions) -> tuple[Network, str]:
    """Return the network and the lowest floating-point precision that it uses on this machine.

    `blobs` are the bytes of its files, so a network cannot make the backend read other files.
    """
    if options.provider not in (PROVIDERS if format == "onnx" else ["cpu"]):
        raise UserError(
            f"provider {options.provider!r} is not supported for format {format}. "
            f"An onnx bundle takes {', '.join(PROVIDERS)}; the other formats run on the CPU."
        )
    if options.precision not in PRECISIONS:
        raise UserError(f"precision must be one of {PRECISIONS}, got {options.precision!r}.")
    load = dict(onnx=_load_onnx, openvino=_load_openvino, ncnn=_load_ncnn)[format]
    return load(import_without_telemetry(PACKAGES[format]), blobs, options)


def _build_inputs(names: list[str], image: np.ndarray, threshold: float) -> dict[str, np.ndarray]:
    inputs = {IMAGE: image[None], THRESHOLD: np.array([threshold], np.float32)}
    return {name: inputs[name] for name in names}  # a dense network takes no threshold


def _load_onnx(ort: Any, blobs: list[bytes], options: BackendOptions) -> tuple[Network, str]:
    ort.disable_telemetry_events()
    providers, session_options = PROVIDERS[options.provider], ort.SessionOptions()
    # By default, ONNX Runtime pins a thread to every core, ignoring the affinity mask.
    default_threads = 0 if get_cpu_count() == os.cpu_count() else get_cpu_count()
    session_options.intra_op_num_threads = options.threads or default_threads
    # Decoding needs the cores between runs, and may slow one of them during a run.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    session_options.add_session_config_entry("session.dynamic_block_base", "4")
    error_message = f"ONNX Runtime has no working {providers[0]}. Install onnxruntime-gpu."
    if providers[0] not in ort.get_available_providers():
        raise UserError(error_message)
    if options.provider != "cpu":
        ort.preload_dlls()  # CUDA and cuDNN from pip's packages are not on the library search path
    provider_configs = [(name, PROVIDER_OPTIONS.get(name, {})) for name in providers]
    session = ort.InferenceSession(blobs[0], session_options, providers=provider_configs)
    if providers[0] not in session.get_providers():  # it falls back to the CPU with only a warning
        raise UserError(error_message)
    input_names = [node.name for node in session.get_inputs()]

    def run_network(image: np.ndarray, threshold: float) -> Outputs:
        return session.run([BOXES, SCORES], _build_inputs(input_names, image, threshold))

    return run_network, "float32"


def _load_openvino(ov: Any, blobs: list[bytes], options: BackendOptions) -> tuple[Network, str]:
    config: dict[str, Any] = dict(PERFORMANCE_HINT="LATENCY")
    config["INFERENCE_NUM_THREADS"] = options.threads or 0
    if options.precision == "float32":
        config["INFERENCE_PRECISION_HINT"] = "f32"
    core = ov.Core()
    model = core.compile_model(core.read_model(*blobs), "CPU", config)
    request, input_names = model.create_infer_request(), [node.any_name for node in model.inputs]

    def run_network(image: np.ndarray, threshold: float) -> Outputs:
        outputs = request.infer(_build_inputs(input_names, image, threshold), share_inputs=True)
        return outputs[BOXES], outputs[SCORES]

    return run_network, OPENVINO_TYPES[
        model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    ]


def _load_ncnn(ncnn: Any, blobs: list[bytes], options: BackendOptions) -> tuple[Network, str]:
    net = ncnn.Net()
    net.opt.use_vulkan_compute = False
    # NCNN's default counts the machine's physical cores, whatever the affinity mask.
    net.opt.num_threads = options.threads or min(net.opt.num_threads, get_cpu_count())
    if options.precision == "float32":
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{option}", False)
    if net.load_param_mem(blobs[0].decode()):
        raise ValueError("NCNN cannot parse the .param file")
    net.load_model_mem(blobs[1])

    # NCNN points into the weights' bytes, so `run_network` keeps them alive.
    def run_network(image: np.ndarray, _: float, keep_alive: object = blobs) -> Outputs:
        mat = ncnn.Mat.from_pixels(image, ncnn.Mat.PixelType.PIXEL_BGR2RGB, *image.shape[1::-1])
        mat.substract_mean_normalize([], [1 / 255] * 3)
        with net.create_extractor() as extractor:
            extractor.input("in0", mat)
            outputs = np.array(extractor.extract("out0")[1])
        centres, half_sizes = outputs[:2], outputs[2:4] / 2
        return np.vstack([centres - half_sizes, centres + half_sizes]).T, outputs[4:].T

    return run_network, _get_ncnn_precision(ncnn, net.opt)


def _get_ncnn_precision(ncnn: Any, options: Any) -> str:
    """Return the activations' type, by the conditions of `convert_layout` in NCNN's net.cpp."""
    if options.use_fp16_storage and ncnn.cpu_support_arm_asimdhp():
        return "float16"
    if options.use_bf16_storage:
        return "bfloat16"
    return "float16" if options.use_fp16_storage and ncnn.cpu_support_arm_vfpv4() else "float32"
