"""Temporary patches, for upstream code that offers no extension point."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replace_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Set attribute `name` of a module or class to `replacement`, and restore it on exit."""
    original = vars(owner)[name]  # `getattr` would unwrap a staticmethod
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
