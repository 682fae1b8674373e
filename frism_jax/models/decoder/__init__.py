"""The decoder that every model family shares: pre-norm blocks with rotary, grouped-query attention and a gated MLP.

`model.py` has the stack of layers, and `block.py` one layer with its attention and feed-forward parts.
"""

from frism_jax.models.decoder.block import BlockActivations, HiddenStates
from frism_jax.models.decoder.checkpoint_names import PROJECTIONS, decoder_rules
from frism_jax.models.decoder.config import DecoderConfig
from frism_jax.models.decoder.kv_cache import KVCache
from frism_jax.models.decoder.model import Decoder, DecoderOutput
from frism_jax.models.decoder.pooling import group_masks, mean_pool

__all__ = [
    "PROJECTIONS",
    "BlockActivations",
    "Decoder",
    "DecoderConfig",
    "DecoderOutput",
    "HiddenStates",
    "KVCache",
    "decoder_rules",
    "group_masks",
    "mean_pool",
]
