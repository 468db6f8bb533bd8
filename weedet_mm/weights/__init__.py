"""The trained models that ship in the package. Each directory is both a run and a bundle."""

import os
from pathlib import Path

SHIPPED_MODELS = ("sprig",)
WEIGHTS_DIRECTORY = Path(__file__).resolve().parent


def locate_model(name: str | os.PathLike) -> Path:
    """Return a shipped model's directory, unless `name` is an existing path or not shipped."""
    path, model_name = Path(name), os.fspath(name).lower()
    use_shipped = model_name in SHIPPED_MODELS and not path.exists()
    return WEIGHTS_DIRECTORY / model_name if use_shipped else path


def get_results_directory(checkpoint: Path) -> Path:
    """Return the checkpoint's directory, or one in `work_dirs` if that is inside the package."""
    parent = checkpoint.resolve().parent
    return Path("work_dirs", f"shipped_{parent.name}").resolve() if is_shipped(parent) else parent


def is_shipped(directory: Path) -> bool:
    """Return whether `directory` is a shipped model's."""
    return directory.parent == WEIGHTS_DIRECTORY
