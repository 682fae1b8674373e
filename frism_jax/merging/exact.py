"""Compiles products of whole float32 matrices."""

import functools
from collections.abc import Callable
from typing import Any

import jax

TPU_OPTIONS = {"xla_tpu_scoped_vmem_limit_kib": 4096}
"""With the default, larger tiles, a product at the highest precision takes minutes to compile for a v6e."""


class exact_jit:
    """`jax.jit` for a function that is called from the host, never from another compiled one."""

    def __init__(self, function: Callable[..., Any], static: tuple[int, ...] = ()) -> None:
        self._jit = functools.partial(jax.jit, function, static_argnums=static)
        self._programs: dict[str, Any] = {}

    def on(self, platform: str) -> Any:
        if platform not in self._programs:
            self._programs[platform] = self._jit(compiler_options=TPU_OPTIONS if platform == "tpu" else None)
        return self._programs[platform]

    def __call__(self, *arguments: Any) -> Any:
        return self.on(jax.default_backend())(*arguments)
