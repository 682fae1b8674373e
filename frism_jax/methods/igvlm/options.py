"""iGVLM's recipe keys, which docs/igvlm.md explains. This module imports no JAX."""

import dataclasses

from frism_jax.recipes.training import IGVLMOptions as IGVLMOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class IGVLMSources:
    """The models that an adapter starts from: a text encoder for a new one, or the folder of a trained one."""

    text_encoder: str = "google/siglip-base-patch16-224"
    adapter: str | None = None
