"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

# configs/ stays at the top of the repository, and ships inside the package.
CONFIGS = ["weedet_mm.configs"] + [
    f"weedet_mm.configs.{name}"
    for name in find_namespace_packages("configs", exclude=["*__pycache__"])
]

setup(
    packages=find_packages(include=["weedet_mm*"]) + CONFIGS,
    package_data={"weedet_mm.study.report": ["*.html"], "weedet_mm.weights": ["sprig/*"]},
    package_dir={"weedet_mm.configs": "configs"},
)
