"""Mapping a function over items in threads, with a progress bar."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import process_cpu_count

from tqdm import tqdm

MAX_PENDING_TASKS = 512  # bounds the memory of queued work, and the latency of Ctrl-C
MAX_THREADS = 16  # each keeps a decoded image in memory


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str | None = None
) -> Generator[Result]:
    """Yield the results in order. Threads suffice, since image decoders release the GIL."""
    progress_bar = build_progress_bar(description, len(items))
    with progress_bar, ThreadPoolExecutor(get_thread_count()) as executor:
        for result in executor.map(function, items, buffersize=MAX_PENDING_TASKS):
            progress_bar.update()
            yield result


def get_thread_count() -> int:
    """Return the number of CPUs that this process may use, up to `MAX_THREADS`."""
    return min(process_cpu_count() or 1, MAX_THREADS)


def build_progress_bar(description: str | None, total: int) -> tqdm:
    """Return a progress bar that is shown only with a `description`, and on a terminal."""
    disable = None if description else True  # None shows it on a terminal
    return tqdm(desc=description, total=total, unit="image", leave=False, disable=disable, delay=1)
