"""Sets the XLA options under which collectives between CPU devices or processes neither hang nor mix up their data.

They have to be set before JAX starts. There is no mesh or device to ask by then, so this reads JAX's configuration and
looks at which accelerator plugins are installed.
"""

import importlib.util
import os
import re

import jax

_THREADS_PER_DEVICE = 8
_ACCELERATOR_PACKAGES = ("libtpu", "jax_plugins")
_SCHEDULER_FLAG = "xla_cpu_scheduler_type"


def order_cpu_collectives(multi_process: bool = False) -> None:
    """Makes XLA run collectives in order, if there are several CPU devices or processes.

    XLA's default scheduler lets a collective start while those of a loop are still going on. Gloo then mixes up their
    messages, and within a process they can block all of its threads. The memory-optimised scheduler orders them,
    through the buffers that it reuses. This has no effect once JAX has started.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    device_count = _requested_cpu_devices(flags)
    if device_count > 1:
        thread_count = max(_THREADS_PER_DEVICE * device_count, os.cpu_count() or 1)
        os.environ.setdefault("PJRT_NPROC", str(thread_count))
    has_collectives = device_count > 1 or multi_process
    # An accelerator's library reads these flags too, and stops at one that it does not know.
    if has_collectives and _will_run_on_cpu() and _SCHEDULER_FLAG not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{_SCHEDULER_FLAG}=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED".strip()


def _requested_cpu_devices(xla_flags: str) -> int:
    """Returns the number of CPU devices that JAX's configuration or XLA's flags ask for."""
    flag = re.search(r"host_platform_device_count=(\d+)", xla_flags)
    return max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 1)


def _will_run_on_cpu() -> bool:
    has_accelerator_plugin = any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES))
    return jax.config.values["jax_platforms"] == "cpu" or not has_accelerator_plugin
