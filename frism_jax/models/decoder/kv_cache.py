"""The keys and values of earlier tokens: a cache that generation writes to, and a fixed prefix for training."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from frism_jax.models.decoder.config import DecoderConfig

NewKeysOrValues = Float[Array, "batch kv_heads length size"]
AllKeysOrValues = Float[Array, "batch kv_heads keys size"]


class KVCache(NamedTuple):
    """The keys and values of every layer, with space for `capacity` tokens per sequence."""

    keys: Float[Array, "depth batch kv_heads capacity size"]
    values: Float[Array, "depth batch kv_heads capacity size"]
    length: Int[Array, " batch"]
    """How many tokens each sequence has so far, which is the index at which its next one is written."""

    @classmethod
    def empty(cls, config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype) -> "KVCache":
        """Returns a cache of zeros in which every sequence has the length 0."""
        zeros = jnp.zeros((config.depth, batch, config.kv_heads, capacity, config.head_size), dtype)
        return cls(zeros, zeros, jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        """The number of tokens per sequence that the cache has space for."""
        return self.keys.shape[3]

    def grow(self, capacity: int) -> "KVCache":
        """Returns a copy with a larger capacity."""
        padding = ((0, 0), (0, 0), (0, 0), (0, capacity - self.capacity), (0, 0))
        return KVCache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding), self.length)

    def write(self, layer: Int[Array, ""], key: NewKeysOrValues, value: NewKeysOrValues) -> "KVCache":
        """Returns the cache with one layer's new keys and values. The decoder advances `length` after the last layer.

        It takes either whole prompts, which go into an empty cache, or one token per sequence. A token beyond the
        capacity is dropped, which happens in a slot of the batch whose sequence has ended.
        """

        def write_into(cached: Array, new: Array) -> Array:
            if new.shape[2] > 1:
                return jax.lax.dynamic_update_slice(cached, new[None], (layer, 0, 0, 0, 0))
            return cached.at[layer, jnp.arange(len(new)), :, self.length].set(new[:, :, 0], mode="drop")

        return self._replace(keys=write_into(self.keys, key), values=write_into(self.values, value))


class KVPrefix(NamedTuple):
    """Precomputed keys and values of each sequence's first `length` tokens, which are never written to.

    The decoder scans over the `layers` axis, so a block sees only its slice. A `KVCache` is carried through the scan
    instead, and the backward pass would keep a whole copy of it for every layer.
    """

    keys: Float[Array, "*layers batch kv_heads keys size"]
    values: Float[Array, "*layers batch kv_heads keys size"]
    length: Int[Array, "*layers batch"]

    def extend(self, key: NewKeysOrValues, value: NewKeysOrValues) -> tuple[AllKeysOrValues, AllKeysOrValues]:
        """Returns one layer's keys and values, with the new ones placed directly after each sequence's prefix.

        The last new token is repeated up to the end of the array, where the causal mask hides it.
        """
        offsets = (jnp.arange(self.keys.shape[2]) - self.length[:, None])[:, None, :, None]
        new_indices = offsets.clip(0, key.shape[2] - 1)

        def join(prefix: Array, new: Array) -> Array:
            return jnp.where(offsets < 0, prefix, jnp.take_along_axis(new, new_indices, axis=2))

        return join(self.keys, key), join(self.values, value)
