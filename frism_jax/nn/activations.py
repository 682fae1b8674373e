"""Activation functions, under their names in Hugging Face configs."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from conversion.errors import InputError, suggestion


def _quick_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the sigmoid approximation of GELU that CLIP was trained with."""
    return x * jax.nn.sigmoid(1.702 * x)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": _quick_gelu,
}


def activation(name: str) -> Callable[[Array], Array]:
    """Returns the function that a config's `hidden_act` names, or raises an `InputError` if there is none."""
    if name not in _ACTIVATIONS:
        raise InputError(f"The activation '{name}' is not implemented. {suggestion(name, _ACTIVATIONS)}")
    return _ACTIVATIONS[name]
