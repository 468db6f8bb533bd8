"""The process that trains and evaluates one run. Its arguments are JOB_PATH and STUDY_PID."""

import logging
import os
import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from weedet_mm.errors import UserError, format_error
from weedet_mm.upstream import speed_up_imports
from weedet_mm.upstream.warning_filters import hide_upstream_warnings

POLL_SECONDS = 0.1
OUT_OF_MEMORY_EXIT_CODE = 75  # EX_TEMPFAIL


def exit_with_process(pid: int) -> None:
    """Exit once process `pid` has ended, so that no old worker is alive when a study resumes.

    It polls: on Windows, a thread that blocks on a piped stdin deadlocks the loading of a DLL.
    """
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os._exit(1)


def main(job_path: Path, study_pid: int) -> int | str:
    """Execute the pickled job, and return an exit code or an error message."""
    speed_up_imports()  # process-wide, so not at module level: the scheduler imports this module
    import torch

    from weedet_mm.checkpoint.format import BEST_CHECKPOINT
    from weedet_mm.device import keep_freed_memory
    from weedet_mm.engine import evaluate, train

    Thread(target=exit_with_process, args=[study_pid], daemon=True).start()
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("weedet_mm").setLevel(logging.INFO)
    hide_upstream_warnings()
    keep_freed_memory()
    # The study wrote this file a moment ago, and deletes it when it ends.
    config, overrides, shared, split, results_directory = pickle.loads(job_path.read_bytes())
    try:
        checkpoint = train(config, overrides, resume=True, shared=shared) / BEST_CHECKPOINT
        evaluate(config, checkpoint, overrides, split, results_directory, shared=shared)
    except MemoryError, torch.OutOfMemoryError:
        print("Out of memory. Lower `batch` or `size`.")
        return OUT_OF_MEMORY_EXIT_CODE
    except (UserError, OSError) as error:
        return " ".join(format_error(error).split())
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
