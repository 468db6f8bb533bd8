"""Check the installed dependencies, and report a broken install with the command that fixes it."""

import sys
from importlib import import_module
from importlib.util import find_spec

from weedet_mm.errors import UserError

REINSTALL_MMCV = "pip uninstall -y mmcv mmcv-full mmcv-lite && pip install mmcv-lite==2.0.1"


def check_opencv() -> None:
    """Raise `UserError` unless OpenCV can be imported."""
    try:
        import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"Cannot import OpenCV ({error}). "
            "On a server with no display, run: apt-get install -y libgl1 libglib2.0-0"
        ) from error


def check_install() -> None:
    """Raise `UserError` unless OpenCV imports and mmcv is installed. Imports no torch."""
    check_opencv()
    if "mmcv" not in sys.modules and find_spec("mmcv") is None:
        raise UserError(
            "This command needs the full install of weedet_mm: mmcv is not installed. "
            "weedet_mm_runtime runs bundles only."
        )


def check_environment() -> None:
    """Import mmcv and torch, and raise `UserError` if their versions are incompatible."""
    check_install()
    version = import_module("mmcv").__version__
    if not version.startswith("2.0."):
        raise UserError(f"MMYOLO needs mmcv 2.0, and {version} is installed. Run: {REINSTALL_MMCV}")
    import_module("torch")  # a compiled extension links against it
    try:
        import_module("mmcv._ext")
    except ImportError as error:
        raise UserError(
            f"The installed mmcv was compiled for another PyTorch ({error}). Run: {REINSTALL_MMCV}"
        ) from error
