"""Reading a config with its bases and overrides, and writing one back."""

import ast
import errno
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from mmengine import Config
from mmengine.utils import import_modules_from_strings

from weedet_mm.config.derived_settings import (
    CHECKSUMS,
    clear_unedited_settings,
    compute_checksums,
    find_derived_settings,
)
from weedet_mm.config.settings import SETTINGS, SHORT_NAMES
from weedet_mm.errors import UserError
from weedet_mm.upstream.config_files import load_config_chain
from weedet_mm.upstream.config_paths import CONFIGS_DIRECTORY, PACKAGE_PREFIX
from weedet_mm.utils.fileio import atomic_open, attribute_errors_to

LIBRARY_DIRECTORIES = (
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).resolve().parents[1],
)


def load_config(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    fallbacks: Mapping[str, Any] | None = None,
) -> Config:
    """Read a config, put the default data and recipe beneath it, and apply overrides.

    Args:
        path: A file, or `weedet_mm::` and the name of a packaged config.
        overrides: Values by dotted key. They win over the file.
        fallbacks: Values for the top-level settings that the file and overrides leave empty.
    """
    path = locate_config(path)
    configured = _load_file(path)
    if "model" not in configured:
        raise UserError(f"{path} describes no model. Name one in its _base_.")
    merged = _load_file(CONFIGS_DIRECTORY / "_base_/data/default.py")
    if "recipe" not in configured:
        merged |= _load_file(CONFIGS_DIRECTORY / "_base_/recipes/default.py")
    cfg = Config(merged, filename=str(path), format_python_code=False)
    overrides = {SHORT_NAMES.get(key, key): value for key, value in (overrides or {}).items()}
    _reject_unknown_names({key.split(".")[0] for key in overrides}, "An override")
    with wrap_config_errors(path):
        cfg.merge_from_dict({"default_scope": "weedet_mm", **configured})
        # Singly, since in one call a whole section would replace the dotted keys inside it.
        for key in sorted(overrides, key=lambda key: key.count(".")):
            cfg.merge_from_dict({key: overrides[key]})
    for key, value in (fallbacks or {}).items():
        if cfg.get(key) in (None, {}):
            cfg[key] = value
    if "://" in str(cfg.get("load_from")):
        raise UserError(
            f"{path} has load_from={cfg.load_from}, but training starts only from a local "
            "weedet_mm checkpoint. Set load_from=None to train from scratch, or name those "
            "weights in init_cfg=dict(type='Pretrained', checkpoint=...) of the model."
        )
    return cfg


def locate_config(path: str | Path) -> Path:
    """Return the file for a path, or for `weedet_mm::` and a packaged config's name."""
    name = str(path)
    located = (
        CONFIGS_DIRECTORY / name.removeprefix(PACKAGE_PREFIX)
        if name.startswith(PACKAGE_PREFIX)
        else Path(name)
    )
    if not located.is_file():
        raise UserError(
            f"{path}: no such config. Packaged ones are named as {PACKAGE_PREFIX}rvdr/rvdr.py."
        )
    if located.suffix not in (".py", ".json", ".yaml", ".yml") or not located.stat().st_size:
        raise UserError(f"{path} is not a config, such as a run's config.py.")
    return located


@contextmanager
def wrap_config_errors(path: str | Path) -> Iterator[None]:
    """Raise any exception from running a config, or building from it, as a `UserError`."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):  # an I/O error
            raise
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{path}: {_format_plugin_frame(error)}{cause}") from error


def _format_plugin_frame(error: BaseException) -> str:
    """Return "FILE:LINE: " for the innermost frame in the user's own code, or else ""."""
    frames = traceback.extract_tb(error.__traceback__)[2:]  # without this module and its caller
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, LIBRARY_DIRECTORIES)):
            return f"{path}:{frame.lineno}: "
    return ""


def save_config(cfg: Config, path: Path) -> None:
    """Write a config that stands alone, and finds its plugins from any working directory."""
    settings = cfg.to_dict()
    # These have class names for keys, which MMEngine would write without escaping.
    by_class = "".join(f"{key} = {settings.pop(key)!r}\n" for key in ("rename", "roles"))
    checksums = (
        "# These show which derived settings are unedited, and may follow `data` and `size`.\n"
        f"{CHECKSUMS} = {compute_checksums(settings)}\n"
    )
    text = Config(settings).pretty_text + by_class + checksums
    directories = sorted({get_import_root(name) for name in get_plugin_names(cfg)})
    preamble = f"import sys\n\nsys.path.extend({directories!r})\n\n" if directories else ""
    with atomic_open(path) as file:
        # MMEngine expands {{...}} even inside strings, and a class name must stay text.
        file.write((preamble + text).replace("{{", r"\x7b\x7b"))


def _load_file(path: Path) -> dict[str, Any]:
    directories: list[str] = []
    used_names: set[str] = set()

    def process_file(config_path: Path, settings: dict[str, Any]) -> None:
        directories.append(str(config_path.resolve().parent))
        if config_path.suffix == ".py":
            used_names.update(_iter_loaded_names(config_path))
        clear_unedited_settings(settings)
        # Now, so that the last file to set a value wins, whichever of its two names it uses.
        for name, dotted_key in SHORT_NAMES.items():
            if name in settings:
                section, key = dotted_key.split(".")
                settings[section] = {**settings.get(section, {}), key: settings.pop(name)}

    # MMEngine writes a copy of each file to the temporary directory.
    with wrap_config_errors(path), attribute_errors_to(Path(gettempdir())):
        cfg = load_config_chain(path, process_file, _clear_class_counts)
        if plugins := cfg.get("custom_imports"):
            roots = [*reversed(directories), str(Path.cwd())]
            sys.path.extend(root for root in roots if root not in sys.path)
            import_module("weedet_mm.models")
            import_modules_from_strings(**plugins)
    _reject_unknown_names(set(cfg) - used_names, str(path))
    return {key: value for key, value in cfg.to_dict().items() if key in SETTINGS}


def _clear_class_counts(settings: dict[str, Any]) -> None:
    """An OpenMMLab config's `num_classes` counts COCO's, and is not the user's setting."""
    for setting in find_derived_settings(settings):
        setting.clear()


def _iter_loaded_names(path: Path) -> Iterator[str]:
    """A variable that some config goes on to use is a helper, not a setting."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr


def _reject_unknown_names(names: Iterable[str], source: str) -> None:
    if unknown := sorted(set(names) - SETTINGS.keys()):
        close = get_close_matches(unknown[0], SETTINGS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Set data, size, epochs, batch or model."
        raise UserError(f"{source} sets {', '.join(unknown)}, which would have no effect. {hint}")


def get_plugin_names(cfg: Config) -> list[str]:
    """Return the modules that `custom_imports` has imported."""
    names = cfg.get("custom_imports", {}).get("imports") or []
    return [name for name in ([names] if isinstance(names, str) else names) if name in sys.modules]


def get_import_root(name: str) -> str:
    """Return the `sys.path` entry from which the module `name` was imported."""
    module = sys.modules[name]
    location = next(iter(module.__path__)) if hasattr(module, "__path__") else module.__file__
    return str(Path(str(location)).resolve().parents[name.count(".")])
