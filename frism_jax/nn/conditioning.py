"""How an instruction enters a block of a vision tower. With zeros, either way leaves the block as it was."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from frism_jax.nn.attention import attention, merge_heads, split_heads

States = Float[Array, "count patches width"]


class AdaLN(NamedTuple):
    """`norm(x) · (1 + scale) + shift`, at the input of the attention (site 0) and of the MLP (site 1)."""

    scale: Float[Array, "*blocks count 2 width"]
    shift: Float[Array, "*blocks count 2 width"]

    def modulated(self, normed: States, site: int) -> States:
        # In bfloat16, 1 + scale would round a small scale away.
        return normed + (normed * self.scale[:, site, None] + self.shift[:, site, None])


class CrossAttention(NamedTuple):
    """The patches attend to the instruction's tokens."""

    query: Float[Array, "*blocks width width"]
    keys: Float[Array, "*blocks count words width"]
    values: Float[Array, "*blocks count words width"]
    visible: Bool[Array, "*blocks count words"]
    output: Float[Array, "*blocks width width"]

    def read(self, normed: States, heads: int) -> States:
        query, keys, values = (split_heads(x, heads) for x in (normed @ self.query, self.keys, self.values))
        return merge_heads(attention(query, keys, values, self.visible[:, None])) @ self.output


Conditioning = AdaLN | CrossAttention
