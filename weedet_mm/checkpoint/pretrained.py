"""Starting a backbone from timm's ImageNet weights, which are fetched only on request."""

import logging
from pathlib import Path
from typing import Any

from mmdet.models.backbones import SSDVGG
from mmengine import Config
from torch import Tensor, nn

from weedet_mm.config.resolver import iter_sections
from weedet_mm.errors import UserError

WEIGHTS_FILE = "model.safetensors"

logger = logging.getLogger(__name__)


def get_starting_weights(cfg: Config) -> str | None:
    """Return the weights that training starts from, or None for a random initialization.

    `load_from` replaces every tensor, so it takes precedence. Other sources are joined by commas.
    """
    if cfg.get("load_from"):
        return str(cfg.load_from)
    sources = [get_imagenet_weights(cfg), *get_init_checkpoints(cfg.model)]
    return ", ".join(dict.fromkeys(filter(None, sources))) or None


def get_init_checkpoints(model_cfg: dict[str, Any]) -> list[str]:
    """Return the checkpoints that a `Pretrained` initializer or a `pretrained` argument names."""
    checkpoints = []
    for section in iter_sections(model_cfg):
        if str(section.get("type")).rpartition(".")[2] in ("Pretrained", "PretrainedInit"):
            checkpoints.append(section.get("checkpoint"))
        elif section.get("pretrained") is True:  # as in timm, where the architecture selects them
            checkpoints.append(f"pretrained {section.get('model_name', section.get('type'))}")
        else:
            checkpoints += [section.get("pretrained"), section.get("checkpoint_path")]
    return [str(checkpoint) for checkpoint in checkpoints if checkpoint]


def get_imagenet_weights(cfg: Config) -> str | None:
    """Return `imagenet_weights` if `pretrained` is set, and otherwise None."""
    if not cfg.get("pretrained"):
        return None
    if not cfg.get("imagenet_weights"):
        raise UserError(
            f"{cfg.filename} names no imagenet_weights, so it trains from scratch only. "
            "Faster R-CNN, SSD and RetinaNet have them."
        )
    return cfg.imagenet_weights


def locate_weights(name: str) -> Path:
    """Return a local safetensors file, or download that of a model on Hugging Face."""
    if Path(name).is_file():
        return Path(name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, WEIGHTS_FILE))
    except Exception as error:  # which one depends on the hub's HTTP library
        raise UserError(
            f"{name} is no file, and its {WEIGHTS_FILE} cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Fetch it elsewhere, and set imagenet_weights to the file."
        ) from error


def load_backbone(backbone: nn.Module, name: str) -> None:
    """Fill every tensor of the backbone, or raise."""
    from mmpretrain.models import VGG
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(locate_weights(name))
    except SafetensorError as error:
        raise UserError(f"{name} is not a safetensors file: {error}") from error
    expected = backbone.state_dict()
    if isinstance(backbone, VGG | SSDVGG):  # these number their layers differently
        weights = dict(zip(expected, _list_vgg_tensors(weights), strict=False))
    for key, tensor in expected.items():
        if key not in weights or weights[key].shape != tensor.shape:
            raise UserError(f"{name} does not fit this backbone: it has no {key} of that shape.")
    backbone.load_state_dict({key: weights[key] for key in expected})
    logger.info(f"The backbone starts from {name}.")


def _list_vgg_tensors(weights: dict[str, Tensor]) -> list[Tensor]:
    """In order: the convs, then the two hidden layers, thinned out into SSD's last two convs."""
    convs = sorted({int(key.split(".")[1]) for key in weights if key.startswith("features.")})
    tensors = [weights[f"features.{conv}.{part}"] for conv in convs for part in ("weight", "bias")]
    if "pre_logits.fc1.weight" in weights:
        tensors += [
            weights["pre_logits.fc1.weight"][::4, :, ::3, ::3],
            weights["pre_logits.fc1.bias"][::4],
            weights["pre_logits.fc2.weight"][::4, ::4],
            weights["pre_logits.fc2.bias"][::4],
        ]
    return tensors
