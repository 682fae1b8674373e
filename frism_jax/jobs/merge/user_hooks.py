"""The former place of `frism_jax.methods.hooks`."""

from frism_jax.methods.hooks import Tensor, UserHooks

__all__ = ["Tensor", "UserHooks"]
