import json
from pathlib import Path

import pytest

from weedet_mm.errors import UserError
from weedet_mm.utils.versioning import StoredFormat

THIRD_VERSION = StoredFormat(
    (
        lambda content: content | dict(metres=content["centimetres"] / 100),
        lambda content: content | dict(area=content["metres"] ** 2),
    )
)


def save_and_load(content):
    path = Path("stored.json")
    path.write_text(json.dumps(content))
    loaded = THIRD_VERSION.load_json(path)
    assert json.loads(path.read_text()) == content
    return loaded


@pytest.mark.parametrize(
    "content",
    [
        dict(format_version=1, centimetres=300),
        dict(format_version=2, metres=3),
        dict(format_version=3, area=9),
    ],
)
def test_load_json_applies_the_migrations_after_the_stored_version(content):
    loaded = save_and_load(content)
    assert (loaded["format_version"], loaded["area"]) == (3, 9)


def test_load_json_names_both_versions_for_a_newer_file():
    with pytest.raises(UserError, match=r"newer weedet_mm: it has version 4, .* up to 3"):
        save_and_load(dict(format_version=4))


@pytest.mark.parametrize(
    "content", [[], {}, dict(format_version=0), dict(format_version="1"), dict(format_version=1)]
)
def test_load_json_rejects_a_malformed_file(content):
    with pytest.raises(UserError, match="damaged"):
        save_and_load(content)
