"""iGVLM's recipe keys, whose docstrings describe them in docs/recipes.md. This module imports no JAX."""

import dataclasses
from typing import Literal

from frism_jax.recipes.values import PositiveFloat, PositiveInt


@dataclasses.dataclass(frozen=True, kw_only=True)
class IGVLMOptions:
    """The architecture of the text-conditioned branch. These keys are stored with a trained adapter."""

    conditioning: Literal["adaln", "cross_attention", "none"] = "adaln"
    """How the question enters: by `adaln`, by `cross_attention` from the patches to its tokens, or with `none` not at
    all."""
    fusion: Literal["add", "dynamic_only", "interleave"] = "add"
    """`add` adds the two branches. `dynamic_only` drops the static one. `interleave` alternates their tokens, which
    doubles the count."""
    zero_start: bool = True
    """Start the layer that joins the branches at zero. If false, it starts at random."""
    guided_by: Literal["question", "first_line", "nothing"] = "question"
    """What the text encoder reads: the whole `question`, its `first_line`, or `nothing`, which gives a control with the
    same parameters."""
    blocks: PositiveInt | None = None
    """Condition only this many of the tower's last blocks, and share the earlier ones between the branches. If unset,
    all."""
    pool_tokens: bool = False
    """Average the image tokens of each tile into one, after the projector. The question then has to choose what that
    token says."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class IGVLMSources:
    """The models that an adapter starts from: a text encoder for a new one, or the folder of a trained one."""

    text_encoder: str = "google/siglip-base-patch16-224"
    """The CLIP or SigLIP model that embeds the question. The paper uses CLIP."""
    adapter: str | None = None
    """The output of an earlier training, whose iGVLM adapter to start from."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class IGVLMStageOptions:
    """iGVLM's keys that may differ from stage to stage."""

    modulation_learning_rate: PositiveFloat | None = None
    """The peak learning rate of the layers that bring the question into the tower. If unset, `learning_rate`, which
    the layer that joins the branches always has."""
