import sys
import warnings
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import mmcv
import pytest
import torch
from mmcv import ops
from mmdet.models.losses import FocalLoss, focal_loss
from torch.utils.flop_counter import FlopCounterMode

from tests.support import run_python, write_text_file
from weedet_mm.errors import UserError
from weedet_mm.evaluation.complexity import count_gflops
from weedet_mm.upstream import check_environment
from weedet_mm.upstream.warning_filters import hide_upstream_warnings


def test_nms_works_without_the_compiled_extension():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    scores = torch.tensor([0.9, 0.8, 0.7])
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [0, 2]
    assert ops.nms(boxes, scores, 0.52)[1].tolist() == [0, 1, 2]  # the IoU is 0.5
    assert ops.nms(boxes, scores, 0.52, offset=1)[1].tolist() == [0, 2]  # and here 6/11


def test_roi_align_averages_its_region():
    ramp = torch.arange(8.0).expand(1, 1, 8, 8)
    pooled = ops.RoIAlign((1, 2))(ramp, torch.tensor([[0.0, 2, 2, 6, 6]]))
    assert pooled.flatten().tolist() == [2.5, 4.5]


def test_focal_loss_on_the_cuda_branch_equals_the_cpu_one():
    logits, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 3, 3, 1])
    cuda_branch_loss = focal_loss.sigmoid_focal_loss(logits, labels, None, gamma=2.0, alpha=0.25)
    torch.testing.assert_close(cuda_branch_loss, FocalLoss()(logits, labels))


def test_stub_extension_error_names_the_missing_operator():
    with pytest.raises(UserError, match="softnms"):
        ops.soft_nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1))


def test_check_environment_rejects_mmcv_2_2_with_install_command(monkeypatch):
    monkeypatch.setattr(mmcv, "__version__", "2.2.0")
    with pytest.raises(UserError, match=r"2\.2\.0 is installed.*pip install mmcv-lite==2\.0\.1"):
        check_environment()


def test_opencv_without_libgl_reports_install_command():
    write_text_file("cv2.py", "raise ImportError('libGL.so.1: cannot open shared object file')")
    process = run_python("-m", "weedet_mm", "demo", check=False)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "apt-get install -y libgl1" in process.stderr


def test_compiled_extension_takes_precedence_over_the_stub(tmp_path, monkeypatch):
    write_text_file("_ext.py", "compiled = True")
    monkeypatch.setattr(mmcv, "__path__", [*mmcv.__path__, str(tmp_path)])
    monkeypatch.setattr(mmcv, "_ext", mmcv._ext)
    monkeypatch.delitem(sys.modules, "mmcv._ext")
    assert import_module("mmcv._ext").compiled is True


def test_importing_the_package_and_its_command_line_loads_no_torch():
    module_names = run_python("-c", "import sys, weedet_mm.cli; print(*sys.modules)").stdout.split()
    assert {"torch", "mmengine", "numpy"} & set(module_names) == set()


@pytest.mark.parametrize("order", ["weedet_mm, mmengine", "mmengine, weedet_mm"])
def test_package_base_configs_load_in_either_import_order(order):
    write_text_file(
        "a.py", "_base_ = ['weedet_mm::rvdr/rvdr.py', 'mmdet::_base_/schedules/schedule_1x.py']"
    )
    script = f"""
import sys
sys.modules["pkg_resources"] = None
import {order}
cfg = mmengine.Config.fromfile("a.py")
print(cfg.model.backbone.type, cfg.train_cfg.max_epochs)
"""
    assert run_python("-c", script).stdout.split() == ["RevCol", "12"]


def test_mmdet_loads_beside_transformers():
    Path("transformers-5.0.0.dist-info").mkdir()
    write_text_file("transformers-5.0.0.dist-info/METADATA", "Name: transformers\nVersion: 5.0.0\n")
    write_text_file("transformers.py", "")
    script = "import sys, weedet_mm, mmdet.apis, mmdet.models; print(*sys.modules)"
    module_names = run_python("-c", script).stdout.split()
    assert "mmpretrain.models" in module_names
    assert "mmpretrain.models.multimodal.blip" not in module_names


def test_slow_libraries_load_only_when_mmdet_uses_them():
    script = """
import sys, weedet_mm.upstream
weedet_mm.upstream.speed_up_imports()
import torch, weedet_mm.engine, weedet_mm.models
slow_modules = ("sklearn", "matplotlib", "scipy.optimize", "scipy.linalg")
print([name for name in slow_modules if name in sys.modules])
from mmdet.models.dense_heads import paa_head
from mmdet.models.task_modules.assigners import hungarian_assigner
print(hungarian_assigner.linear_sum_assignment([[5, 1], [2, 9]])[1])
print(paa_head.skm.GaussianMixture(1).fit([[1], [5]]).means_.round(3))
from mmdet.models.task_modules.tracking import kalman_filter
print(kalman_filter.scipy.linalg.det([[2, 0], [0, 3]]))
"""
    assert run_python("-c", script).stdout.splitlines() == ["[]", "[1 0]", "[[3.]]", "6.0"]


def test_evaluation_imports_no_compiler_sympy_or_mmpretrain(run):
    script = """
import sys
from weedet_mm.cli import main
assert main(["test", f"{sys.argv[1]}/config.py", sys.argv[1], "--work-dir", "scores"]) == 0
print({"torch._dynamo", "triton", "sympy", "mmpretrain"} & sys.modules.keys())
"""
    assert run_python("-c", script, run).stdout.splitlines()[-1] == "set()"


def test_only_upstream_syntax_warnings_are_hidden():
    script = """
import weedet_mm
for path in ("/site/mmdet/a.py", "/site/my_mmdet_work/b.py"):
    compile("1 is 1", path, "exec")
"""
    shown = run_python("-c", script).stderr
    assert ("a.py" in shown, "b.py" in shown) == (False, True)


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_speed_up_imports_restores_the_garbage_collector(switch):
    script = f"""
import gc, weedet_mm.upstream
weedet_mm.upstream.speed_up_imports()
gc.{switch}()
import mmdet.apis
print(gc.isenabled())
"""
    assert run_python("-c", script).stdout.split() == [str(switch == "enable")]


def test_importing_the_package_installs_no_import_speed_ups():
    script = """
import gc, weedet_mm, mmdet.apis
from mmdet.models.task_modules.assigners import hungarian_assigner
from scipy.optimize import linear_sum_assignment
print(gc.get_freeze_count(), hungarian_assigner.linear_sum_assignment is linear_sum_assignment)
"""
    assert run_python("-c", script).stdout.split() == ["0", "True"]


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: torch.conv2d(x, torch.ones(6, 2, 3, 3), stride=2, groups=2),
        lambda x: torch.nn.functional.linear(x, torch.ones(3, 8)),
        lambda x: x @ x,
        lambda x: x @ torch.ones(8),
        lambda x: torch.conv_transpose2d(x, torch.ones(4, 2, 3, 3)),
        lambda x: torch.einsum("ncij,ncjk->ncik", x, x),
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x),
    ],
)
def test_count_gflops_equals_flop_counter_mode(operation):
    features = torch.ones(1, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        operation(features)
    model = SimpleNamespace(test_step=operation)
    assert count_gflops(model, features) == counter.get_total_flops() / 1e9


def test_hide_upstream_warnings_keeps_gpu_warnings():
    emitted = [
        ("CUDA initialization: The NVIDIA driver on your system is too old", "torch.cuda"),
        ("CUDA initialization: CUDA unknown error", "torch.accelerator"),
        ("GPU0 is not compatible with the current PyTorch installation", "torch.cuda"),
        ("autocast is deprecated", "torch.cuda.amp.autocast_mode"),
        ("a registry is deprecated", "mmengine.registry"),
    ]
    with warnings.catch_warnings(record=True, action="always") as shown:
        hide_upstream_warnings()
        for message, module in emitted:
            warnings.warn_explicit(message, UserWarning, "file.py", 1, module)
    assert [str(warning.message) for warning in shown] == [message for message, _ in emitted[:3]]
