"""The `weedet_mm` scope. Each registry is a child of MMYOLO's, so its types need no prefix."""

from mmengine.registry import Registry

from weedet_mm.upstream import check_environment

check_environment()  # first, so that incompatible versions are reported with their fix

import mmyolo.registry as mmyolo_registry  # noqa: E402  (MMYOLO asserts on import)


def _build_child(parent: Registry, *locations: str) -> Registry:
    # A lookup does not import a parent's modules, so the child lists them too.
    return Registry(
        parent.name, parent=parent, scope="weedet_mm", locations=[*parent._locations, *locations]
    )


MODELS = _build_child(mmyolo_registry.MODELS, "weedet_mm.models")
TASK_UTILS = _build_child(mmyolo_registry.TASK_UTILS, "weedet_mm.models")
DATASETS = _build_child(mmyolo_registry.DATASETS, "weedet_mm.datasets.weed_dataset")
DATA_SAMPLERS = _build_child(mmyolo_registry.DATA_SAMPLERS, "weedet_mm.datasets.samplers")
TRANSFORMS = _build_child(
    mmyolo_registry.TRANSFORMS,
    "weedet_mm.datasets.transforms.per_image",
    "weedet_mm.datasets.transforms.batch_augment",
)
METRICS = _build_child(mmyolo_registry.METRICS, "weedet_mm.evaluation.weed_metric")
LOOPS = _build_child(mmyolo_registry.LOOPS, "weedet_mm.engine")
HOOKS = _build_child(mmyolo_registry.HOOKS, "weedet_mm.engine")
OPTIM_WRAPPERS = _build_child(mmyolo_registry.OPTIM_WRAPPERS, "weedet_mm.engine")
OPTIM_WRAPPER_CONSTRUCTORS = _build_child(
    mmyolo_registry.OPTIM_WRAPPER_CONSTRUCTORS, "weedet_mm.engine"
)
OPTIMIZERS = _build_child(mmyolo_registry.OPTIMIZERS, "weedet_mm.engine")

# These stay empty. MMEngine warns whenever it builds in a scope that lacks one of them.
MODEL_WRAPPERS = _build_child(mmyolo_registry.MODEL_WRAPPERS)
PARAM_SCHEDULERS = _build_child(mmyolo_registry.PARAM_SCHEDULERS)
VISBACKENDS = _build_child(mmyolo_registry.VISBACKENDS)
VISUALIZERS = _build_child(mmyolo_registry.VISUALIZERS)
WEIGHT_INITIALIZERS = _build_child(mmyolo_registry.WEIGHT_INITIALIZERS)
