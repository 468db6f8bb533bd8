"""Expose each file of a config's inheritance chain, which MMEngine merges internally."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine import Config

from weedet_mm.upstream.patching import replace_attribute

UPSTREAM_KEYS = ("model", "load_from")


def load_config_chain(
    path: Path,
    after_file: Callable[[Path, dict[str, Any]], None],
    after_upstream_model: Callable[[dict[str, Any]], None],
) -> Config:
    """Load a config without importing its `custom_imports`.

    `after_file` gets each file, bases first, with the settings merged so far, and may edit them.
    A model config from an OpenMMLab package gives only its `model` and `load_from`, since its COCO
    data, pipelines and schedule would replace ours. `after_upstream_model` gets those instead.
    """
    original_file2dict = Config._file2dict
    is_packaged_stack: list[bool] = []  # for each open file, whether it is in a package

    def load_file_and_notify(filename: str, *args: Any, **kwargs: Any) -> tuple[dict, str, dict]:
        is_packaged_stack.append(".mim" in Path(filename).parts)
        settings, *text_and_env = original_file2dict(filename, *args, **kwargs)
        is_packaged = is_packaged_stack.pop()
        if not is_packaged or not any(is_packaged_stack):
            if is_packaged and "model" in settings:
                settings = {key: settings[key] for key in UPSTREAM_KEYS if settings.get(key)}
                after_upstream_model(settings)
            else:
                after_file(Path(filename), settings)
        return settings, *text_and_env

    with replace_attribute(Config, "_file2dict", staticmethod(load_file_and_notify)):
        return Config.fromfile(path, import_custom_modules=False)
