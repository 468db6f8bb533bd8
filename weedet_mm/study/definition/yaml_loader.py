"""Loading hand-written YAML, with limits on its size."""

import re
from pathlib import Path
from typing import Any

import yaml

from weedet_mm.data.formats.common import read_text
from weedet_mm.data.issues import AnnotationParseError, TextDecodeError
from weedet_mm.errors import UserError

MAX_FILE_MB = 1
MAX_VALUES = 100_000  # with aliases expanded
EXPONENT_FLOAT = re.compile(r"^-?[\d.]*\d[eE]-?\d+$")


class StudyLoader(yaml.SafeLoader):
    """Rejects duplicate keys and parses 1e-3 as a float. PyYAML does neither."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(None, None, f"`{key.value}` is repeated", key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


StudyLoader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FLOAT, None)


def load_yaml_mapping(path: Path) -> dict[Any, Any]:
    """Load a study file's top-level mapping, or raise `UserError`."""
    try:
        text = read_text(path, MAX_FILE_MB)
        _validate_value_count(yaml.compose(text, StudyLoader))
        content = yaml.load(text, StudyLoader)
    except TextDecodeError as error:
        raise UserError(f"{path}:{error.line} is not valid UTF-8. Save it as UTF-8.") from error
    except (AnnotationParseError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a study file, which has lines such as `epochs: 40`.")
    return content


def _validate_value_count(root: yaml.Node | None) -> None:
    nodes: list[Any] = [root] if root else []
    for node in nodes:
        if len(nodes) > MAX_VALUES:
            raise AnnotationParseError(f"it has more than the limit of {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            nodes += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
