"""Raise where MMEngine only logs that a checkpoint does not fit, and leaves weights random."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from weedet_mm.errors import UserError
from weedet_mm.upstream.patching import replace_attribute


def patch_init_detector(module: Any) -> None:
    """Make `init_detector` load weedet_mm's checkpoints strictly."""

    def load_checkpoint(model: Any, filename: str, map_location: str | None = None) -> Any:
        from mmengine.runner import CheckpointLoader

        return _load_into_model(model, CheckpointLoader.load_checkpoint(filename, map_location))

    module.load_checkpoint = load_checkpoint


def patch_inferencer(module: Any) -> None:
    """Make `DetInferencer` load weedet_mm's checkpoints strictly."""
    module._load_checkpoint_to_model = _load_into_model


def _load_into_model(model: Any, checkpoint: Any) -> Any:
    """Load strictly if the checkpoint or the config is weedet_mm's, and else as MMEngine does."""
    from mmengine import DefaultScope
    from mmengine.runner.checkpoint import _load_checkpoint_to_model

    scope = getattr(DefaultScope.get_current_instance(), "scope_name", None)
    is_strict = "weedet_format" in checkpoint or scope == "weedet_mm"
    try:
        return _load_checkpoint_to_model(model, checkpoint, strict=is_strict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"The checkpoint does not fit this config's model. Use the config.py of the run that "
            f"made it. MMEngine reports: {cause}"
        ) from error


@contextmanager
def require_matching_weights() -> Iterator[None]:
    """Make a `Pretrained` initializer raise unless it loads half of its module's parameters.

    Not all are required, since a detector may add layers to a classifier's backbone.
    """
    from mmengine.runner import checkpoint

    load_state_dict = checkpoint.load_state_dict

    def load_and_validate(module: Any, weights: Any, *args: Any, **kwargs: Any) -> None:
        parameters = dict(module.named_parameters())
        missing_names = [
            name
            for name, parameter in parameters.items()
            if name not in weights or weights[name].shape != parameter.shape
        ]
        if 2 * len(missing_names) > len(parameters):
            raise UserError(
                f"The checkpoint in the init_cfg of {type(module).__name__} lacks "
                f"{len(missing_names)} of its {len(parameters)} parameters, such as "
                f"{missing_names[0]}. Check `checkpoint`, and `prefix`, such as 'backbone.'."
            )
        load_state_dict(module, weights, *args, **kwargs)

    with replace_attribute(checkpoint, "load_state_dict", load_and_validate):
        yield
