"""How much of each layer's attention goes to the image."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.names import Tree
from frism_jax.models.decoder import PROBES, Decoder
from frism_jax.models.model import Model
from frism_jax.nn.attention import attention
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch
from frism_jax.training.batches import forward_batches
from frism_jax.training.losses import answer_states


def image_attention(model: Model, items: Sequence[AnsweredPrompt]) -> Float[np.ndarray, " layers"]:
    """The share of attention on image tokens, as a mean over heads and the positions that predict an answer."""
    if not (pictured := [item for item in items if item.prompt.is_image.any()]):
        raise InputError("No training example has an image, so attention to images cannot be measured. Add images.")
    batches = forward_batches(model, pictured, "Attention to images")
    sums = sum(to_host(_sums(model.decoder, model.params["decoder"], batch)).astype(float) for _, batch in batches)
    return np.asarray(sums) / sum(len(item.answer) for item in pictured)


@functools.partial(jax.jit, static_argnums=0)
def _sums(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, " layers"]:
    _, probes = decoder.apply({"params": params}, batch, method=answer_states, mutable=PROBES)

    def one_layer(layer: tuple[Array, Array, Array]) -> Array:
        queries, keys, mask = layer
        # With values of 1 at the image and 0 elsewhere, attention returns the image's share.
        marks = jnp.broadcast_to(batch.inputs.is_image[:, None, :, None], keys.shape).astype(jnp.float32)
        shares = attention(queries, keys, marks, mask)[..., 0].mean(axis=1)
        return jnp.sum(jnp.take_along_axis(shares, batch.positions, axis=1), where=batch.distilled)

    return jax.lax.map(one_layer, probes[PROBES]["layers"]["attention"][0])
