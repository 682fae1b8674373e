"""Joins this process to the others of a run."""

import os

import jax

from conversion.errors import InputError, first_line
from frism_jax.parallel.mesh import order_cpu_collectives

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "FRISM_PROCESSES", "FRISM_PROCESS_ID")


def initialize_distributed() -> None:
    """From `_BY_HAND`'s variables if the last two are set; otherwise JAX asks the TPU runtime, Slurm or Open MPI."""
    if jax.distributed.is_initialized():
        return
    order_cpu_collectives(processes=True)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM, which training handles.
    try:
        heartbeat = int(os.environ.get("FRISM_HEARTBEAT_SECONDS", 100))
        if not any(name in os.environ for name in _BY_HAND[1:]):
            return jax.distributed.initialize(heartbeat_timeout_seconds=heartbeat)
        address, count, index = (os.environ[name] for name in _BY_HAND)
        jax.distributed.initialize(
            address, int(count), int(index), cluster_detection_method="deactivate", heartbeat_timeout_seconds=heartbeat
        )
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(
            f"--distributed cannot find the other processes ({first_line(error)}). Outside a TPU pod, Slurm and "
            f"Open MPI, set {_BY_HAND[0]} (host:port), {_BY_HAND[1]} and {_BY_HAND[2]} (from 0)."
        ) from error
