"""MMEngine's runner, with one directory per run, a selected device and safe checkpoints."""

import copy
import logging
import uuid
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner
from mmyolo.models import YOLOv8Head
from torch import nn
from torch.utils.data import DataLoader

from weedet_mm.checkpoint.fine_tuning import load_starting_weights
from weedet_mm.checkpoint.format import Checkpoint, locate_checkpoint
from weedet_mm.checkpoint.frozen_stages import validate_frozen_stages
from weedet_mm.checkpoint.model_loader import move_model_to_device
from weedet_mm.checkpoint.pretrained import get_imagenet_weights, load_backbone
from weedet_mm.config.resolver import get_eval_loader_cfg
from weedet_mm.config.settings import Effect, get_setting_names
from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.device import disable_tf32, select_device
from weedet_mm.engine.data_setup import LoadedData
from weedet_mm.engine.work_dir import LOG_NAME
from weedet_mm.models import PixelYOLOv8Head
from weedet_mm.models.losses.reduction import use_sum_reduction
from weedet_mm.registry import DATASETS
from weedet_mm.upstream.strict_loading import require_matching_weights


def build_dataset(dataset_cfg: dict, data: LoadedData) -> Any:
    """Build one split's dataset over `data`, so that no file is read again."""
    return DATASETS.build(dict(dataset_cfg, annotations=data.annotations, cache=data.cache))


def build_loader(loader_cfg: dict, data: LoadedData, **loader_args: Any) -> DataLoader:
    """Build a data loader over `data`. `loader_args` are for `Runner.build_dataloader`."""
    dataset = build_dataset(loader_cfg["dataset"], data)
    # MMEngine deep-copies the config, which would copy a dataset but does not copy a function.
    loader_cfg = dict(loader_cfg, dataset=dict(type=lambda: dataset))
    return Runner.build_dataloader(loader_cfg, **loader_args)


class WeedRunner(Runner):
    """Trains a resolved config on data that is already loaded.

    Args:
        split_record: The images that each checkpoint lists.
        scans: The image scans that the run saves.
        resume_from: The content of `last.pth`, to continue a run.
    """

    _log_dir: str

    def __init__(
        self,
        cfg: Config,
        data: LoadedData,
        split_record: SplitRecord,
        scans: Sequence[ImageScan],
        resume_from: Checkpoint | None,
        launcher: str,
    ) -> None:
        self.data, self.annotations = data, data.annotations
        self.split_record, self.scans, self.resume_from = split_record, scans, resume_from
        names = [name for name in get_setting_names(Effect.RUNNER) if name in cfg]
        arguments = {name: copy.deepcopy(cfg[name]) for name in names}
        # MMEngine keeps loggers by name, for the life of the process.
        super().__init__(**arguments, cfg=cfg, launcher=launcher, experiment_name=uuid.uuid4().hex)

    @property
    def detector(self) -> Any:
        """The model, without its DistributedDataParallel wrapper."""
        return self.model.module if self.distributed else self.model

    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        super().register_hooks(default_hooks, custom_hooks)
        is_enabled = dict(
            BroadcastBuffersHook=self.distributed,
            TensorBoardHook=self.cfg.get("tensorboard") and is_main_process(),
            CudaGraphHook=self.cfg.get("cuda_graphs"),
        )
        for name in filter(is_enabled.get, is_enabled):
            self.register_hook(dict(type=name))

    def build_logger(self, log_level: int | str = "INFO", **logger_args: Any) -> MMLogger:
        with suppress(OSError):
            Path(self._log_dir).rmdir()  # the time-stamped directory that MMEngine just made
        self._log_dir = self.work_dir
        logger = super().build_logger(log_level, str(Path(self.work_dir) / LOG_NAME), **logger_args)
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler):
                # A full disk would print a traceback per line. The next checkpoint reports it.
                handler.handleError = lambda record: None  # type: ignore[method-assign]
            else:
                handler.setLevel(logging.ERROR)
        return logger

    def build_visualizer(self, visualizer: dict | None = None) -> Any:
        return super().build_visualizer(visualizer or dict(type="Visualizer"))

    def dump_config(self) -> None:
        """`RunFilesHook` writes it, once the run is sure to start."""

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        detector = super().build_model(model)
        for module in detector.modules():
            if isinstance(module, PixelYOLOv8Head):
                module.validate_losses()
            elif isinstance(module, YOLOv8Head):
                use_sum_reduction(module)
        return detector

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        model = move_model_to_device(model, select_device(self.cfg.device))
        if not self.distributed:
            return model
        # Gradients alone are shared: `BroadcastBuffersHook` sends the statistics when they matter.
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            module=model, broadcast_buffers=False, find_unused_parameters=unused
        )

    def build_dataloader(self, dataloader: dict | DataLoader, **loader_args: Any) -> DataLoader:
        if isinstance(dataloader, DataLoader):
            return dataloader
        return build_loader(dataloader, self.data, **loader_args)

    def build_val_loop(self, loop: Any) -> Any:
        self._val_dataloader = loader = self.build_dataloader(
            get_eval_loader_cfg(self.cfg, "val"), seed=self.seed
        )
        self._val_evaluator = dict(self.cfg.val_evaluator, dataset=loader.dataset)
        val_loop: Any = super().build_val_loop(loop)
        val_loop.run = disable_tf32()(val_loop.run)
        return val_loop

    def train(self) -> nn.Module:
        is_float32 = self.cfg.optim_wrapper.get("precision") == "float32"
        with disable_tf32() if is_float32 else nullcontext():
            return super().train()

    def _init_model_weights(self) -> None:
        with require_matching_weights():
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        if last := self.resume_from:
            self._resume = True
            self.call_hook("after_load_checkpoint", checkpoint=last)  # swaps the EMA weights out
            self.detector.load_state_dict(last["state_dict"])
            self.optim_wrapper.load_state_dict(last["optimizer"])
            schedulers = zip(self.param_schedulers or (), last["param_schedulers"], strict=True)
            for scheduler, state in schedulers:
                scheduler.load_state_dict(state)
            self.train_loop.load_state_dict(last["loop"])
        elif self.cfg.get("load_from"):
            checkpoint_path = locate_checkpoint(self.cfg.load_from)
            load_starting_weights(self.detector, self.cfg, checkpoint_path, self.annotations)
        else:
            if name := get_imagenet_weights(self.cfg):
                load_backbone(self.detector.backbone, name)
            loaded = self.detector.backbone if name else None
            validate_frozen_stages(self.detector.train(), "model", loaded)
