import copy
import inspect
from dataclasses import fields

import pytest
from mmengine.runner import Runner

from tests.support import YOLOV8N, make_training_overrides, write_text_file
from weedet_mm.config.resolver import resolve_config, validate_config
from weedet_mm.config.settings import SETTINGS, Effect, get_setting_names
from weedet_mm.data.options import ReadOptions
from weedet_mm.engine import load_config, train
from weedet_mm.engine.data_setup import load_data
from weedet_mm.errors import UserError

PLUGIN = """from torch import nn
from weedet_mm.registry import MODELS

@MODELS.register_module(force=True)
class FailingNeck(nn.Module):
    def forward(self, features):
        return nn.functional.linear(features[0], features[1])
"""


def test_reader_settings_are_the_fields_of_read_options():
    assert set(get_setting_names(Effect.READER)) == {field.name for field in fields(ReadOptions)}


def test_runner_settings_are_the_arguments_of_mmengines_runner():
    expected = SETTINGS.keys() & inspect.signature(Runner).parameters.keys()
    assert set(get_setting_names(Effect.RUNNER)) == expected - {"resume", "test_dataloader"}


def test_validating_loading_and_resolving_leave_their_configs_unchanged(field):
    loaded = load_config(YOLOV8N, dict(data=str(field), size=70, classes="crop"))
    loaded_before = copy.deepcopy(loaded.to_dict())
    validated = validate_config(loaded)
    validated_before = copy.deepcopy(validated.to_dict())
    resolved = resolve_config(validated, load_data(validated).annotations)
    assert (loaded.to_dict(), validated.to_dict()) == (loaded_before, validated_before)
    assert (resolved.train_cfg.augment.size, resolved.classes) == (96, ["crop"])


def test_train_names_the_file_and_line_of_a_plugins_error(field):
    write_text_file("failing_neck.py", PLUGIN)
    config = write_text_file(
        "failing.py",
        f"_base_ = {str(YOLOV8N)!r}\ncustom_imports = dict(imports=['failing_neck'])\n"
        "model = dict(neck=dict(_delete_=True, type='FailingNeck'))",
    )
    with pytest.raises(UserError, match=r"failing_neck\.py:7: RuntimeError"):
        train(config, make_training_overrides(field))
