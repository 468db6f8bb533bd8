"""Selects the robot's modules. The metadata is in pyproject.toml."""

import tomllib
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parents[1]
# These import the training stack, or the annotation formats.
EXCLUDED_MODULES = (
    "weedet_mm/deploy/inference/checkpoint_detector.py",
    "weedet_mm/deploy/inference/pseudo_labels.py",
    "weedet_mm/upstream/config_files.py",
)


class BuildRobotModules(build_py):
    """Packages only the modules that ruff checks as Python 3.11. The others need torch or 3.14."""

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
        patterns = settings["tool"]["ruff"]["per-file-target-version"]
        robot_paths = {path for pattern in patterns for path in ROOT.glob(pattern)}
        robot_paths -= {ROOT / name for name in EXCLUDED_MODULES}
        modules = super().find_package_modules(package, package_dir)
        return [module for module in modules if Path(module[2]).resolve() in robot_paths]


setup(cmdclass=dict(build_py=BuildRobotModules))
