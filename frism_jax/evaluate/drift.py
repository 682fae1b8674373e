"""How far a model has moved from its teacher: KL a token on the teacher's own answers."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax import stats
from frism_jax.models.decoder import Decoder
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch
from frism_jax.training.batches import forward_batches
from frism_jax.training.losses import answer_states, token_losses


def measure_kl(
    teacher: Model, model: Model, items: Sequence[AnsweredPrompt], groups: Sequence[Hashable], label: str
) -> stats.Estimate:
    """KL(teacher ‖ model) in nats, averaged over answer tokens. The items hold the teacher's states."""
    totals = np.zeros(len(items))
    for indices, batch in forward_batches(model, items, label):
        rows = row_kl(model.decoder, teacher.params["decoder"], model.params["decoder"], batch)
        totals[indices] = to_host(rows)[: len(indices)]
    return stats.ratio(totals.clip(min=0), [len(item.answer) for item in items], groups)


@functools.partial(jax.jit, static_argnums=0)
def row_kl(decoder: Decoder, teacher: Tree, params: Tree, batch: Batch) -> Float[Array, " batch"]:
    bound = decoder.bind({"params": params})
    states, head = answer_states(bound, batch), decoder.bind({"params": teacher}).unembed
    kl, _ = token_losses(bound.unembed, states, batch.labels, batch.teacher, teacher_unembed=head)
    return (kl * batch.distilled).sum(axis=1)
