"""iGVLM's recipe keys, which docs/igvlm.md explains. This module imports no JAX."""

from frism_jax.recipes.training import IGVLMOptions

__all__ = ["IGVLMOptions"]
