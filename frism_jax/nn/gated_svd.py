"""A linear layer that can carry a gated delta beside its weight."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from frism_jax.nn.matmul import FLIPPED, flipped_product, product

DELTAS = "deltas"
"""The variable collection that holds a `GatedDelta` at the path of each kernel that has one."""
PRODUCT = "product"
"""The name, for a remat policy, of each product of the tokens with a matrix."""


class GatedDelta(NamedTuple):
    """The matrix `left @ diag(gates) @ right`. The gates are float32 even where the factors are not."""

    left: Float[Array, "*stack inputs rank"]
    gates: Float[Array, "*stack rank"]
    right: Float[Array, "*stack rank outputs"]

    def fold(self, precision: jax.lax.Precision | None = None) -> Float[Array, "*stack inputs outputs"]:
        return jnp.matmul(*self.scaled(), precision=precision)

    def scaled(self) -> tuple[Float[Array, "*stack inputs rank"], Float[Array, "*stack rank outputs"]]:
        """The factors, with the gates in the smaller."""
        left, gates, right = self
        if left.shape[-2] <= right.shape[-1]:
            return (left * gates[..., None, :]).astype(left.dtype), right
        return left, (gates[..., None] * right).astype(right.dtype)

    def summed(self, count: int) -> "GatedDelta":
        """A stack of `count` matrices, each the sum of a run of this stack's, with their factors side by side."""
        inputs, rank = self.left.shape[1:]
        left = self.left.reshape(count, -1, inputs, rank).swapaxes(1, 2).reshape(count, inputs, -1)
        return GatedDelta(left, self.gates.reshape(count, -1), self.right.reshape(count, -1, self.right.shape[-1]))


def should_fold(tokens: int, inputs: int, rank: int, outputs: int) -> bool:
    """Whether folding takes fewer multiplications than the factored form, forward and backward together.

    Factored, the tokens pass both factors twice. Folded, the product is formed and differentiated
    once, and the tokens make one more pass for the weight's gradient.
    """
    return (2 * rank + tokens) * inputs * outputs < 2 * tokens * rank * (inputs + outputs)


class GatedLinear(nn.Module):
    """`x @ (kernel + delta) + bias`, and an ordinary linear layer when no delta is supplied."""

    features: int
    use_bias: bool = False
    mixed: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows = x.reshape(-1, x.shape[-1])
        flipped: Float[Array, "outputs inputs"] | None = self.get_variable("params", FLIPPED)
        y = self._gated(rows) if flipped is None else flipped_product(rows, flipped)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return checkpoint_name(y, PRODUCT).reshape(*x.shape[:-1], self.features)

    @nn.nowrap
    def _gated(self, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (rows.shape[1], self.features))
        delta: GatedDelta | None = self.get_variable(DELTAS, "kernel")
        times = functools.partial(product, mixed=self.mixed)
        if delta is None:
            return times(rows, kernel)
        if should_fold(len(rows), len(kernel), delta.gates.size, self.features):
            return times(rows, kernel + times(*delta.scaled()))
        along = checkpoint_name(times(rows, delta.left), PRODUCT) * delta.gates
        return times(rows, kernel) + times(along.astype(rows.dtype), delta.right)
