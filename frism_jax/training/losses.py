"""Losses at the positions of an answer. Logits are formed a chunk at a time and never kept."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from frism_jax.models.decoder import Decoder
from frism_jax.parallel.sharding import mesh_of
from frism_jax.processing.batching import Batch

CHUNK_TOKENS = 256
"""For each device that the vocabulary is split over."""

PerToken = Float[Array, "batch answer"]
Unembed = Callable[[Float[Array, "tokens width"]], Float[Array, "tokens vocab"]]


def answer_states(decoder: Decoder, batch: Batch) -> Float[Array, "batch answer width"]:
    """The final hidden states that predict each answer token. `decoder` is bound to its variables."""
    return at_answers(decoder.read(batch.inputs)[0], batch)


def at_answers(hidden: Float[Array, "batch length width"], batch: Batch) -> Float[Array, "batch answer width"]:
    return jnp.take_along_axis(hidden, batch.positions[..., None], axis=1)


def token_losses(
    unembed: Unembed,
    student: Float[Array, "batch answer width"],
    labels: Int[Array, "batch answer"],
    teacher: Float[Array, "batch answer width"] | None = None,
    chunk_tokens: int | None = None,
    teacher_unembed: Unembed | None = None,
) -> tuple[PerToken, PerToken]:
    """KL(teacher ‖ student) over the whole vocabulary (zero with no teacher), and the labels' cross-entropy."""
    (rows, length), mesh = labels.shape, mesh_of(student)
    chunk_tokens = chunk_tokens or CHUNK_TOKENS * (mesh.shape["fsdp"] * mesh.shape["tensor"] if mesh else 1)
    chunks = -(-length // max(1, chunk_tokens // rows))
    size = -(-length // chunks)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, chunks * size - length)] + [(0, 0)] * (x.ndim - 2))
        return (
            padded.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1).reshape(chunks, rows * size, *x.shape[2:])
        )

    def join(x: Array) -> PerToken:
        return x.reshape(chunks, rows, size).swapaxes(0, 1).reshape(rows, -1)[:, :length]

    def log_probabilities(logits: Array) -> Array:
        # Not log_softmax: on a CPU, XLA fuses that with the product into a kernel several times slower.
        logits = logits.astype(jnp.float32)
        return logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True)

    @jax.checkpoint
    def one_chunk(chunk: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        states, wanted, teacher_states = chunk
        log_q = log_probabilities(unembed(states))
        cross_entropy = -jnp.take_along_axis(log_q, wanted[:, None], axis=-1)[:, 0]
        if teacher_states is None:
            return jnp.zeros_like(cross_entropy), cross_entropy
        log_p = log_probabilities((teacher_unembed or unembed)(teacher_states))
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1), cross_entropy

    kl, cross_entropy = jax.lax.map(one_chunk, jax.tree.map(split, (student, labels, teacher)))
    return join(kl), join(cross_entropy)


def masked_mean(values: PerToken, mask: Bool[Array, "batch answer"], count: Array | None = None) -> Float[Array, ""]:
    """Zero where nothing is selected. `count` stands in for the number of selected positions."""
    count = mask.sum() if count is None else count
    return jnp.sum(values, where=mask) / jnp.where(count > 0, count, 1)
