"""Connects this process to the other processes of a multi-host run."""

import os

import jax

from conversion.errors import InputError, first_line
from frism_jax.parallel.cpu_collectives import order_cpu_collectives

_ADDRESS_VARIABLE = "JAX_COORDINATOR_ADDRESS"
_COUNT_VARIABLE = "FRISM_PROCESSES"
_INDEX_VARIABLE = "FRISM_PROCESS_ID"
_DEFAULT_HEARTBEAT_SECONDS = 100


def initialize_distributed() -> None:
    """Calls `jax.distributed.initialize`, unless that has been done.

    If `FRISM_PROCESSES` or `FRISM_PROCESS_ID` is set, they and `JAX_COORDINATOR_ADDRESS` describe the run. Otherwise
    JAX asks the TPU runtime, Slurm or Open MPI.
    """
    if jax.distributed.is_initialized():
        return
    order_cpu_collectives(multi_process=True)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM, which training handles.
    try:
        heartbeat_seconds = int(os.environ.get("FRISM_HEARTBEAT_SECONDS", _DEFAULT_HEARTBEAT_SECONDS))
        if _COUNT_VARIABLE in os.environ or _INDEX_VARIABLE in os.environ:
            jax.distributed.initialize(
                coordinator_address=os.environ[_ADDRESS_VARIABLE],
                num_processes=int(os.environ[_COUNT_VARIABLE]),
                process_id=int(os.environ[_INDEX_VARIABLE]),
                cluster_detection_method="deactivate",
                heartbeat_timeout_seconds=heartbeat_seconds,
            )
        else:
            jax.distributed.initialize(heartbeat_timeout_seconds=heartbeat_seconds)
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(
            f"--distributed cannot find the other processes ({first_line(error)}). Outside a TPU pod, Slurm and "
            f"Open MPI, set {_ADDRESS_VARIABLE} (host:port), {_COUNT_VARIABLE} and {_INDEX_VARIABLE} (from 0)."
        ) from error
