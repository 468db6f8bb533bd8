"""Validating a stored record against its `TypedDict`."""

from pathlib import Path
from typing import Any, cast

import msgspec

from weedet_mm.errors import UserError


def validate_record[Record](content: Any, record_type: type[Record], path: Path) -> Record:
    """Return `content`, which was loaded from `path`, unchanged. Extra keys are allowed.

    Raises:
        UserError: If a key is missing or has the wrong type. The message names it.
    """
    try:
        msgspec.convert(content, record_type)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{path} is corrupt, or is not one of weedet_mm's files: {error}"
        ) from error
    return cast(Record, content)
