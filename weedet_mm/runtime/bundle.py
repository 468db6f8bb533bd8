"""A bundle: a directory with a network for one backend, and `bundle.json`, which describes it."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import write_json
from weedet_mm.utils.versioning import StoredFormat

BUNDLE_FORMAT = StoredFormat()
BUNDLE_FILE_NAME = "bundle.json"
NETWORK_FILES = dict(
    onnx=("model.onnx",),
    openvino=("model.xml", "model.bin"),
    ncnn=("model.ncnn.param", "model.ncnn.bin"),
)
MAX_INPUT_SIZE = 8192


@dataclass(frozen=True)
class Bundle:
    """The metadata in `bundle.json`. The field names are its keys."""

    format: str
    classes: list[str]
    roles: dict[str, str]
    height: int
    width: int
    tile: int | None
    threshold: float
    nms_iou: float
    precision: str
    spraying: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None  # as exported
    image_size: float | None = None  # the training images' median longest side, in pixels

    def __post_init__(self) -> None:
        validity = dict(
            format=self.format in NETWORK_FILES,
            classes=isinstance(self.classes, list) and _are_strings(self.classes),
            roles=isinstance(self.roles, dict) and _are_strings(self.roles.values()),
            height=_is_in_range(self.height, int, 1, MAX_INPUT_SIZE),
            width=_is_in_range(self.width, int, 1, MAX_INPUT_SIZE),
            tile=self.tile is None or _is_in_range(self.tile, int, 0, math.inf),
            threshold=_is_in_range(self.threshold, Real, 0, 1),
            nms_iou=_is_in_range(self.nms_iou, Real, 0, 1),
            image_size=self.image_size is None or _is_in_range(self.image_size, Real, 1, math.inf),
        )
        for name, is_valid in validity.items():
            if not is_valid:
                raise ValueError(f"invalid {name}: {getattr(self, name)!r}")


def save_bundle(directory: Path, bundle: Bundle) -> None:
    """Write `bundle.json` to `directory`, which must already contain the network's files."""
    names = NETWORK_FILES[bundle.format]
    digests = {name: _compute_digest((directory / name).read_bytes()) for name in names}
    content = BUNDLE_FORMAT.add_version(dict(asdict(bundle), sha256=digests))
    write_json(directory / BUNDLE_FILE_NAME, content, indent=1)


def load_bundle(directory: Path) -> tuple[Bundle, list[bytes]]:
    """Return the metadata and the network files' bytes, verified: corrupt ones crash backends."""
    path = directory / BUNDLE_FILE_NAME
    if not path.is_file():
        raise UserError(f"{directory} is not a bundle: it has no {path.name}. Run `weedet export`.")
    metadata = BUNDLE_FORMAT.load_json(path)
    metadata.setdefault("image_size", None)  # an optional key
    try:
        bundle = Bundle(**{field.name: metadata[field.name] for field in fields(Bundle)})
        digests = {name: metadata["sha256"][name] for name in NETWORK_FILES[bundle.format]}
    except (KeyError, TypeError, ValueError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is corrupt: {cause}.") from error
    contents = []
    for name, digest in digests.items():
        contents.append((directory / name).read_bytes() if (directory / name).is_file() else b"")
        if _compute_digest(contents[-1]) != digest:
            raise UserError(f"{directory / name} is missing or corrupt. Copy the bundle again.")
    return bundle, contents


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _are_strings(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_in_range(value: Any, cls: Any, minimum: float, maximum: float) -> bool:
    return isinstance(value, cls) and not isinstance(value, bool) and minimum <= value <= maximum
