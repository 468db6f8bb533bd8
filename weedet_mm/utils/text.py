"""Normalizing, sorting and escaping names."""

import re
import unicodedata


def casefold_name(text: str) -> str:
    """Return `text` case-folded and in NFC: Windows ignores case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", text).casefold()


def compute_natural_key(text: str) -> str:
    """Return a sort key that orders frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), casefold_name(text))


def normalize_name(name: object) -> str:
    """Return `name` in NFC, with each run of whitespace or control characters as one space."""
    return re.sub(r"[\s\0-\x1f]+", " ", unicodedata.normalize("NFC", str(name))).strip()


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would parse it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
