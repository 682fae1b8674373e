"""The former home of `frism_jax.methods.visionfuse.options`."""

from frism_jax.methods.visionfuse.options import Crop, FuseRecipe, FusionOptions

__all__ = ["Crop", "FuseRecipe", "FusionOptions"]
