"""Keep MMPreTrain's multimodal models unloaded.

`import mmdet.models` loads them whenever transformers is installed, and they import names that
transformers 5 has dropped.
"""

from typing import Any


def disable_multimodal(module: Any) -> None:
    """Clear the flag that MMPreTrain checks before it imports those models."""
    module.WITH_MULTIMODAL = False
