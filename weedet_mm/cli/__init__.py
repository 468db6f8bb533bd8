"""The `weedet` command. Nothing heavy is imported until a command runs."""

import argparse
import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, TextIO

from weedet_mm import __version__
from weedet_mm.cli import data, deployment, studies, training
from weedet_mm.errors import UserError, format_error
from weedet_mm.upstream import speed_up_imports
from weedet_mm.upstream.warning_filters import hide_upstream_warnings

EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`) and return its exit status."""
    parser = _CommandParser(prog="weedet", description="Train, compare and run weed detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (training, studies, deployment, data):
        module.add_commands(commands)
    args = parser.parse_args(arguments)

    speed_up_imports()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit a Windows code page
    output = _PipeSafeStream(sys.stdout)
    logger, handler = logging.getLogger("weedet_mm"), logging.StreamHandler(output)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    hide_upstream_warnings()
    _set_tqdm_thread_lock()
    try:
        with redirect_stdout(output):
            return args.run(args) or 0
    except (UserError, OSError) as error:
        if "debug" in args:
            traceback.print_exception(error)
        print(f"error: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        logger.removeHandler(handler)


class _CommandParser(argparse.ArgumentParser):
    """Accepts `--debug` at every level, since subparsers have their parent's class."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A subparser's default would overwrite a flag that came before the command.
        self.add_argument(
            "--debug", action="store_true", default=argparse.SUPPRESS, help="show error tracebacks"
        )


class _PipeSafeStream:
    """Discards output once the reader, such as `head`, closes the pipe, so the command finishes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Do nothing: `write` flushes."""


def _set_tqdm_thread_lock() -> None:
    """Replace tqdm's process lock, whose resource tracker reports a leak after SIGKILL."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())
