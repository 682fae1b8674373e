"""Compiles a function once per platform, with the compiler options of that platform.

This is for functions that ask for the highest precision in products of whole float32 matrices. A TPU needs a compiler
option for those, which other devices reject. Nothing here sets the precision.
"""

from collections.abc import Callable
from typing import Any

import jax

TPU_OPTIONS = {"xla_tpu_scoped_vmem_limit_kib": 4096}
"""With the default, larger tiles, a product at the highest precision takes minutes to compile for a v6e."""


def platform_of(*arguments: Any) -> str:
    """Returns the platform, such as "cpu" or "tpu", on which a jitted function of these arguments would run.

    This is JAX's rule: an array that is committed to a device decides, and otherwise the default device in effect.
    """
    for leaf in jax.tree.leaves(arguments):
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_concrete and leaf.committed:
            return next(iter(leaf.devices())).platform
    device = jax.default_device.value or jax.local_devices()[0]
    # `jax.default_device` takes a platform's name as well as a device.
    return device if isinstance(device, str) else device.platform


class jit_per_platform:
    """`jax.jit` with the compiler options of the platform on which each call runs.

    Call the result from the host only: JAX refuses compiler options inside another compiled function. `static` lists
    the positions of the static arguments.
    """

    def __init__(self, function: Callable[..., Any], static: tuple[int, ...] = ()) -> None:
        self._function = function
        self._static = static
        self._by_platform: dict[str, Any] = {}

    def on(self, platform: str) -> Any:
        """Returns the jitted function for `platform`. It can be traced on a machine that lacks such a device."""
        if platform not in self._by_platform:
            options = TPU_OPTIONS if platform == "tpu" else None
            self._by_platform[platform] = jax.jit(self._function, static_argnums=self._static, compiler_options=options)
        return self._by_platform[platform]

    def __call__(self, *arguments: Any) -> Any:
        """Runs the function where its arguments lie."""
        return self.on(platform_of(*arguments))(*arguments)
