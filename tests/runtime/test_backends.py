"""How the runtime configures ONNX Runtime, OpenVINO and NCNN."""

import os

import pytest

from tests.support import run_python
from weedet_mm.errors import UserError
from weedet_mm.runtime import Detector
from weedet_mm.runtime.backends import import_without_telemetry

PRINT_NCNN_THREAD_COUNT = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import ncnn
from weedet_mm.runtime import Detector
net = ncnn.Net()
net.opt.num_threads = 8  # the default on a machine with 8 cores
ncnn.Net = lambda: net
Detector(sys.argv[1])
print(net.opt.num_threads)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there is no affinity mask")
def test_ncnn_uses_only_the_cores_in_the_affinity_mask(bundles):
    assert run_python("-c", PRINT_NCNN_THREAD_COUNT, bundles["ncnn"]).stdout.split() == ["1"]


def test_cuda_provider_preloads_its_libraries_and_disables_tf32(monkeypatch):
    ort, calls = import_without_telemetry("onnxruntime"), []
    build_session = ort.InferenceSession

    def build_cpu_session(model, session_options, providers):
        calls.append(providers[0])
        return build_session(model, session_options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append("preload_dlls"))
    monkeypatch.setattr(ort, "InferenceSession", build_cpu_session)
    with pytest.raises(UserError, match="no working CUDAExecutionProvider"):
        Detector("sprig", provider="cuda")
    assert calls == ["preload_dlls", ("CUDAExecutionProvider", dict(use_tf32="0"))]


@pytest.mark.parametrize("precision, expected", [("auto", "float16"), ("float32", "float32")])
def test_ncnn_reports_float16_on_a_cpu_that_has_it(bundles, monkeypatch, precision, expected):
    monkeypatch.setattr(import_without_telemetry("ncnn"), "cpu_support_arm_asimdhp", lambda: 1)
    assert Detector(bundles["ncnn"], precision=precision).inference_precision == expected


def test_openvino_reports_the_precision_of_its_compiled_model(bundles, monkeypatch):
    ov = import_without_telemetry("openvino")
    assert Detector(bundles["openvino"], precision="float32").inference_precision == "float32"
    monkeypatch.setattr(ov.CompiledModel, "get_property", lambda self, name: ov.Type.bf16)
    assert Detector(bundles["openvino"]).inference_precision == "bfloat16"
