"""Downloading a video. An MP4 often has its index last, and not every web server can seek."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib import request
from urllib.parse import unquote, urlsplit

from weedet_mm.runtime.video.timed_frame import VideoError
from weedet_mm.runtime.video.urls import redact_url


@contextmanager
def download_temporarily(url: str, timeout: float) -> Iterator[Path]:
    """Yield the path of a copy of the HTTP `url`, which may have a user name and password."""
    parts = urlsplit(url)
    plain_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    passwords = request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username:
        credentials = (unquote(parts.username), unquote(parts.password or ""))
        passwords.add_password(None, plain_url, *credentials)
    opener = request.build_opener(
        request.HTTPBasicAuthHandler(passwords), request.HTTPDigestAuthHandler(passwords)
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "video")
        try:
            with opener.open(plain_url, timeout=timeout) as response, path.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            # The others' messages can quote the URL.
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise VideoError(f"{redact_url(url)} cannot be downloaded: {cause}.") from None
        yield path
