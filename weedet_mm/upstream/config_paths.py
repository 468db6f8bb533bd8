"""Make `_base_ = "package::file.py"` work, for OpenMMLab's packages and for ours."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

PACKAGE_PREFIX = "weedet_mm::"

_ROOT = Path(__file__).resolve().parents[1]
# Inside the package once installed; beside it in a checkout.
CONFIGS_DIRECTORY = _ROOT / "configs" if (_ROOT / "configs").is_dir() else _ROOT.parent / "configs"


def _get_installed_path(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return str(Path(spec.origin).parent)


def patch_package_lookup(module: Any) -> None:
    """Replace MMEngine's package lookup, which needs the removed `pkg_resources`."""
    module.is_installed = lambda package: find_spec(package) is not None
    module.get_installed_path = _get_installed_path


def patch_config(module: Any) -> None:
    """Resolve `weedet_mm::`. MMEngine accepts only listed packages with a `.mim` model index."""
    patch_package_lookup(module)
    original_get_cfg_path = module.Config._get_cfg_path

    def get_cfg_path(base: str, child_path: str) -> tuple[str, str | None]:
        if base.startswith(PACKAGE_PREFIX):
            return str(CONFIGS_DIRECTORY / base.removeprefix(PACKAGE_PREFIX)), None
        return original_get_cfg_path(base, child_path)

    module.Config._get_cfg_path = staticmethod(get_cfg_path)
