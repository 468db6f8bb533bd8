"""Shorten start-up in the processes that weedet_mm owns: the CLI and the study worker.

Our dependencies import scikit-learn, pyplot, SciPy, SymPy and PyTorch's compiler at module
level, which costs every command over two seconds. Those imports are deferred to first use.
"""

import builtins
import gc
import sys
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

from weedet_mm.upstream.import_hook import ImportHook, ModuleCallback

# Each writes `import a.b` or `from a.b import c`, and only calls them or reads their attributes.
MODULES_WITH_SLOW_IMPORTS = (
    "mmdet.evaluation.metrics.crowdhuman_metric",
    "mmdet.models.dense_heads.paa_head",
    "mmdet.models.task_modules.assigners.hungarian_assigner",
    "mmdet.models.task_modules.assigners.topk_hungarian_assigner",
    "mmdet.models.task_modules.tracking.aflink",
    "mmdet.models.task_modules.tracking.interpolation",
    "mmdet.models.task_modules.tracking.kalman_filter",
    "mmdet.utils.mot_error_visualize",
    "torchvision.ops.roi_align",
    # MMEngine imports FSDP, and so DTensor, which imports SymPy. weedet_mm creates no DTensor.
    # The first names its import in an `except` clause, which a `LazyImport` cannot match.
    "torch.distributed.tensor._decompositions",
    "torch.distributed.tensor._collective_utils",
    "torch.distributed.tensor._ops._conv_ops",
    "torch.distributed.tensor._ops._math_ops",
    "torch.distributed.tensor._ops._matrix_ops",
    "torch.distributed.tensor._ops._tensor_ops",
)
SLOW_IMPORT_PREFIXES = (
    "matplotlib.",
    "scipy.",
    "sklearn.",
    "torch._dynamo.",
    "torch.fx.experimental.symbolic_shapes",
)
# These import all of MMPreTrain if it is installed, only for person re-identification.
REID_MODULES = (
    "mmdet.models.data_preprocessors.reid_data_preprocessor",
    "mmdet.models.reid.base_reid",
    "mmdet.models.reid.linear_reid_head",
)
LARGE_PACKAGES = (
    "torch",
    "mmengine",
    "mmcv",
    "mmdet",
    "mmdet.apis",
    "mmyolo.models",
    "weedet_mm.engine",
)


@cache
def speed_up_imports() -> None:
    """Defer slow imports, and pause the garbage collector while large packages load.

    This affects the whole process, so only an entry point calls it, before it imports torch.
    """
    wrappers = dict.fromkeys(MODULES_WITH_SLOW_IMPORTS + REID_MODULES, _execute_with_lazy_imports)
    wrappers |= dict.fromkeys(LARGE_PACKAGES, _execute_without_gc)
    sys.meta_path.insert(0, ImportHook(wrappers))


class LazyImport:
    """A proxy that imports `module:attribute` when it is called or an attribute is read."""

    def __init__(self, dotted_name: str) -> None:
        self._dotted_name = dotted_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect` and the like probe every module's globals
            raise AttributeError(name)
        return getattr(resolve_name(self._dotted_name), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self._dotted_name)(*args, **kwargs)


def _execute_with_lazy_imports(module: ModuleType, exec_module: ModuleCallback) -> None:
    """Replace `__import__` in `module` only, so that no other module's imports change."""
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_lazily}
    exec_module(module)


def _import_lazily(name: str, globals: Any, locals: Any, fromlist: Any, level: int) -> Any:
    package, _, submodule = name.partition(".")
    if package == "mmpretrain":  # `REID_MODULES` catch this: the dependency is optional
        raise ImportError(f"{name} is not imported for re-identification models")
    if level or not name.startswith(SLOW_IMPORT_PREFIXES) or not find_spec(package):
        return builtins.__import__(name, globals, locals, fromlist, level)
    if fromlist:
        return SimpleNamespace(**{member: LazyImport(f"{name}:{member}") for member in fromlist})
    return SimpleNamespace(**{submodule: LazyImport(f"{name}:")})


def _execute_without_gc(module: ModuleType, exec_module: ModuleCallback) -> None:
    """Skip garbage collection, which takes a quarter of the import time and frees little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        exec_module(module)
    finally:
        # Later collections skip frozen objects, which saves most of a second at exit. Triton's
        # must stay collectable, or its bindings report them as leaks on stderr.
        if "triton" not in sys.modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
