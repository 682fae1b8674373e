"""Spreads independent jobs, such as one for each matrix, over the hosts and their devices."""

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
    """Every job's result, a JSON value, on every host. Each runs once, on one of the host's `devices`."""

    def run(own: Sequence[Job]) -> list[Any]:
        with progress.task(label or "", len(own) if label else 0) as advance:
            return on_devices(work, own, devices or jax.local_devices(), advance)

    return hosts.map_over_hosts(run, jobs)
