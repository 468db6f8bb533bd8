"""Video URLs. Cameras take passwords in the user part, the path or the query."""

import re

URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/?#;]*)(.*)", re.DOTALL)


def is_url(source: object) -> bool:
    """Return whether `source` is a string of the form scheme://host."""
    return isinstance(source, str) and URL.fullmatch(source) is not None


def redact_url(url: str) -> str:
    """Return only the scheme, host and port of `url`, for use in messages and results."""
    scheme, authority, remainder = URL.findall(url)[0]
    # An unescaped password can contain a slash, and what precedes that is then no host.
    host = "..." if "@" in remainder else authority.rpartition("@")[2]
    return f"{scheme}://{host}"
