"""Any one value of a file, replaced or removed, gives a result or a message, and no traceback."""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import write_text_file
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.synthetic import generate_field
from weedet_mm.errors import UserError
from weedet_mm.runtime.bundle import Bundle, load_bundle, save_bundle
from weedet_mm.study.definition.study_file import load_study
from weedet_mm.study.definition.tags import load_tags

DELETED = "deleted"
INVALID_VALUES = [
    DELETED,
    None,
    True,
    0,
    -1,
    1.5,
    1e308,
    10**30,
    float("nan"),
    "",
    "x",
    "²",
    "\0",
    "../x",
]
INVALID_VALUES += [[], [[]], [None], ["x", 1], {}, {"x": None}, {"x": []}, "x" * 300]
fuzz_settings = settings(
    max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def list_nodes(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 4)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from list_nodes(node[key])


def corrupt_value(content, data):
    content = copy.deepcopy(content)
    nodes = list(list_nodes(content))
    node, key = nodes[data.draw(st.integers(0, len(nodes) - 1))]
    node[key] = data.draw(st.sampled_from(INVALID_VALUES))
    if node[key] == DELETED:
        del node[key]
    return content


@pytest.fixture(scope="module")
def datasets_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    field = generate_field(directory / "set", dict(train=2, val=1, test=1), size=64)
    commands.split_dataset(field, directory / "split")
    commands.convert_dataset(field, directory / "yolo", None, "yolo")
    return directory


@pytest.mark.parametrize(
    ("directory", "name"),
    [("set", "annotations/val.json"), ("split", "weedet_split.json"), ("yolo", "data.yaml")],
)
@fuzz_settings
@given(data=st.data())
def test_load_dataset_accepts_or_rejects_corrupt_file(datasets_directory, directory, name, data):
    if not Path("copy").exists():
        shutil.copytree(datasets_directory, "copy")
    content = corrupt_value(
        yaml.safe_load((datasets_directory / directory / name).read_bytes()), data
    )
    serialize = json.dumps if ".json" in name else yaml.safe_dump
    write_text_file(Path("copy", directory, name), serialize(content))
    with suppress(UserError, OSError):
        dataset = load_dataset(Path("copy", directory))
        for image in dataset.images:
            assert (image.boxes[:, 2:] > image.boxes[:, :2]).all()
            assert set(image.labels) <= set(range(len(dataset.classes)))


@fuzz_settings
@given(st.data())
def test_load_bundle_accepts_or_rejects_corrupt_file(data):
    write_text_file("model.onnx", "network")
    fields = (["crop", "weed"], dict(weed="weed"), 64, 96, 720, 0.25, 0.7, "float32")
    save_bundle(Path(), Bundle("onnx", *fields))
    write_text_file(
        "bundle.json", json.dumps(corrupt_value(json.loads(Path("bundle.json").read_bytes()), data))
    )
    with suppress(UserError):
        bundle, files = load_bundle(Path())
        assert files == [b"network"]
        assert 0 <= bundle.threshold <= 1
        assert bundle.tile is None or type(bundle.tile) is int


@fuzz_settings
@given(st.data())
def test_load_study_accepts_or_rejects_corrupt_file(data):
    model = dict(
        name="A", config="weedet_mm::rvdr/rvdr.py", overrides={"a.b": 1}, grid=dict(size=[64])
    )
    content = dict(
        models=["weedet_mm::yolov8/yolov8n.py", model],
        **dict(data="set", seeds=[0, 1], baseline="yolov8n", split="val", tags="tags.csv"),
        **dict(title="T", device="cpu", epochs=3, max_crop_hits=0.1, grid={"c.d": [1]}),
    )
    with suppress(UserError, OSError):
        study = load_study(
            write_text_file("study.yaml", yaml.safe_dump(corrupt_value(content, data)))
        )
        assert study.baseline in [row.name for row in study.experiments]
        assert all(type(seed) is int for row in study.experiments for seed in row.seeds)


@fuzz_settings
@given(st.lists(st.sampled_from([*',;\t|"*[]\\/\r\n\0 é', "val_0001", ".jpg", "near"])))
def test_tag_reader_accepts_or_rejects_random_csv(datasets_directory, tokens):
    dataset = load_dataset(datasets_directory / "set")
    with suppress(UserError):
        tags = load_tags(write_text_file("tags.csv", "".join(tokens)), dataset)
        assert set().union(*tags.values()) <= {image.path for image in dataset.images}
