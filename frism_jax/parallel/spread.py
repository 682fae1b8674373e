"""Distributes independent jobs, such as one for each matrix, over the hosts and their devices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from conversion import hosts
from conversion.workers import on_devices
from frism_jax import progress

Job = TypeVar("Job")


def parallel_map(
    work: Callable[[Job], Any], jobs: Sequence[Job], label: str | None = None, devices: Sequence[Any] = ()
) -> list[Any]:
    """Returns `[work(job) for job in jobs]` on every host, although each job runs on only one.

    Args:
        work: Its results travel between hosts, and so must be JSON values. It may be called from several threads.
        jobs: These must be the same on every host.
        label: The label of a progress bar. Without one there is no bar.
        devices: The devices of this host on which to run the jobs. By default all of them are used.
    """

    def run_local_jobs(local_jobs: Sequence[Job]) -> list[Any]:
        with progress.task(label or "", total=len(local_jobs) if label else 0) as advance:
            return on_devices(work, local_jobs, devices or jax.local_devices(), advance)

    return hosts.map_over_hosts(run_local_jobs, jobs)
