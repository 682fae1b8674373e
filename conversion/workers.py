"""Runs jobs on a few threads within a budget of memory. File access, NumPy and JAX all release the GIL."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

MEMORY_BYTES = 1 << 30
"""What the running jobs may need together. Jobs that need more run one at a time."""
_MOST_THREADS = 12


def thread_count(job_bytes: int) -> int:
    """One more than the cores, which then stay busy while a thread waits for the disk, if memory allows.

    Each accelerator of the host has a thread in any case.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jax = sys.modules.get("jax")
    accelerators = jax.local_device_count() if jax and jax.default_backend() != "cpu" else 1
    return max(accelerators, min(cores + 1, _MOST_THREADS, MEMORY_BYTES // max(1, job_bytes)))


def on_devices(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    devices: Sequence[Any],
    on_done: Callable[[int], None] = lambda count: None,
) -> list[Result]:
    """The jobs' results. Job n computes on device n modulo their number, and the devices work side by side."""
    import jax

    def run(first: int) -> Iterable[tuple[int, Result]]:
        for place in range(first, len(jobs), len(devices)):
            with jax.default_device(devices[first]):
                result = work(jobs[place])
            yield place, result

    results = {}
    for place, result in run(0) if len(devices) == 1 else run_in_threads(run, range(len(devices)), 1):
        results[place] = result
        on_done(1)
    return [results[place] for place in range(len(jobs))]


def run_in_threads(
    work: Callable[[Job], Iterable[Result]], jobs: Sequence[Job], job_bytes: int
) -> Generator[Result, None, None]:
    """Starts the jobs in order and yields what they yield, as it comes. Results should be small.

    After an error, or when the generator is closed, each running job stops at its next yield.
    """
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop = threading.Event()

    def run(job: Job) -> None:
        for result in () if stop.is_set() else work(job):
            events.put(result)
            if stop.is_set():
                return

    with ThreadPoolExecutor(thread_count(job_bytes)) as pool:
        try:
            for job in jobs:
                pool.submit(run, job).add_done_callback(events.put)
            for _ in jobs:
                while not isinstance(event := events.get(), Future):
                    yield event
                event.result()
        finally:
            stop.set()
