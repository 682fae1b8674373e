"""The log-likelihood that a model gives to answers, with teacher forcing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax.models.decoder import Decoder
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import padded_batch_size, tokens_per_batch
from frism_jax.parallel.sharding import local_rows, shard_batch, to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch, batches_by_length, stack_answered


def answer_log_likelihoods(model: Model, items: Sequence[AnsweredPrompt]) -> Float[np.ndarray, " items"]:
    """Returns the sum over t of log p(answer[t] | prompt, answer[:t]) for each item, in nats."""
    config = model.config.decoder
    totals = np.zeros(len(items), np.float32)
    for indices, rows, length in batches_by_length([len(item) for item in items], tokens_per_batch(model.mesh)):
        chosen = [items[index] for index in indices]
        rows = padded_batch_size(rows, model.mesh)
        answer_length = max(len(item.answer) for item in chosen)
        rows_of_this_host = local_rows(rows, model.mesh)
        batch = stack_answered(
            chosen, rows, length, answer_length, config.width, config.feature_width, rows_of_this_host
        )
        by_row = _row_log_likelihoods(model.decoder, model.params["decoder"], shard_batch(batch, model.mesh))
        totals[indices] = to_host(by_row)[: len(indices)]
    return totals


@functools.partial(jax.jit, static_argnums=0)
def _row_log_likelihoods(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, " batch"]:
    """Forms logits only where they predict an answer's token, since an image can add thousands of positions."""
    bound = decoder.bind({"params": params})
    hidden_states = bound.forward(batch.inputs).hidden
    answer_states = jnp.take_along_axis(hidden_states, batch.positions[..., None], axis=1)
    logits = bound.unembed(answer_states).astype(jnp.float32)
    cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return -jnp.sum(cross_entropy, axis=1, where=batch.imitated)
