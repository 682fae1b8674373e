"""Activations, under their names in Hugging Face configs."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array

from conversion.errors import InputError, suggestion

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


def activation(name: str) -> Callable[[Array], Array]:
    if name not in _ACTIVATIONS:
        raise InputError(f"The activation '{name}' is not implemented. {suggestion(name, _ACTIVATIONS)}")
    return _ACTIVATIONS[name]
