"""The decoder's sizes and options."""

import dataclasses

from frism_jax.nn.fused_attention import Kernel
from frism_jax.nn.rope import Rope


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """A decoder's architecture, and in the last three fields how it is computed. It is hashable, as `jit` requires."""

    vocab_size: int
    width: int
    """The size of a hidden state, which transformers calls `hidden_size`."""
    depth: int
    """The number of layers."""
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_length: int
    """The longest sequence that the model supports."""
    rope: Rope
    norm_epsilon: float
    activation: str = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    """Whether the attention's output projection has a bias."""
    mlp_bias: bool = False
    qk_norms: bool = False
    """Whether each head's queries and keys pass through an RMSNorm, as in Qwen3."""
    window: int | None = None
    """For sliding-window attention, how many of the latest keys a query attends to."""
    deepstack_layers: int = 0
    """For Qwen3-VL's DeepStack, how many of the first layers have further image features added to their output."""
    tied: bool = False
    """Whether the embedding matrix also serves as the output head."""

    kernel: Kernel | None = None
    """The fused kernel for attention over whole sequences. By default the attention scores are materialised."""
    mixed: bool = False
    """Whether the blocks' matrix products round their operands to bfloat16."""
    transposed: bool = False
    """Whether the kernels of the blocks and the head are stored as [outputs, inputs], for decoding on a CPU."""

    @property
    def feature_width(self) -> int:
        """The number of features per image token: its embedding, followed by one vector for each DeepStack layer."""
        return self.width * (1 + self.deepstack_layers)
