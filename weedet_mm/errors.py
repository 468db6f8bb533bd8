"""Errors that the user can fix."""


class UserError(Exception):
    """Names the file, the cause and the fix. The CLI shows its traceback only with `--debug`."""


def format_error(error: UserError | OSError) -> str:
    """Format `error` for the user, without an `OSError`'s errno."""
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)
