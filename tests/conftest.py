import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: its threads would fight over cores

import pytest
from hypothesis import settings
from mmengine import init_default_scope

from tests.support import CONFIGS, make_training_overrides
from weedet_mm.data.synthetic import generate_field
from weedet_mm.deploy.export.exporter import export
from weedet_mm.engine import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    init_default_scope("weedet_mm")


@pytest.fixture(scope="session")
def field(tmp_path_factory):
    return generate_field(tmp_path_factory.mktemp("field"), dict(train=16, val=4, test=4), size=96)


@pytest.fixture(scope="session")
def run(tmp_path_factory, field):
    """RVDR, trained just long enough to report boxes."""
    directory = tmp_path_factory.mktemp("run")
    return train(
        CONFIGS / "rvdr/rvdr.py",
        make_training_overrides(field, work_dir=str(directory), epochs=5, batch=4),
    )


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, field):
    """RVDR, trained until its boxes are on the plants."""
    directory = str(tmp_path_factory.mktemp("trained"))
    settings = make_training_overrides(field, work_dir=directory, size=96, epochs=20, batch=4)
    settings["train_cfg"] = dict(val_interval=100, mosaic=False)
    return train(CONFIGS / "rvdr/rvdr.py", settings | {"optim_wrapper.optimizer.lr": 0.01})


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, trained_run):
    directory = tmp_path_factory.mktemp("bundles")
    return {
        format: export(trained_run, format, directory / f"rvdr_{format}_model", size=(64, 96))
        for format in ("onnx", "openvino", "ncnn")
    }
