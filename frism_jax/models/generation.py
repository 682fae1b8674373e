"""Batched greedy generation with a KV cache."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from conversion.names import Tree
from frism_jax import progress
from frism_jax.data.batching import Inputs, Prompt, by_length, stack_prompts
from frism_jax.layers.attention import causal_mask
from frism_jax.models.decoder import Decoder, KVCache
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import whole_batch
from frism_jax.parallel.sharding import shard_batch

_BATCH_TOKENS = 4096
"""Prompt and answer tokens in one batch, which bounds the cache's memory."""


class _State(NamedTuple):
    token: Int[Array, " batch"]
    position: Int[Array, " batch"]
    visible: Bool[Array, "batch capacity"]
    cache: KVCache


def generate_tokens(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    label: str = "Answering",
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's index and new tokens, a batch at a time. A stop token ends an answer and is kept."""
    batches = by_length([len(prompt) for prompt in prompts], _BATCH_TOKENS, extra=max_new_tokens)
    with progress.task(label, len(batches) * max_new_tokens) as advance:
        for indices, rows, length in batches:
            batch = [prompts[index] for index in indices]
            inputs = stack_prompts(batch, whole_batch(rows, model.mesh), length, model.config.decoder.width, left=True)
            yield from zip(indices, _run(model, inputs, len(batch), max_new_tokens, stop_tokens, advance), strict=True)


def generate_all(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    label: str = "Answering",
) -> list[list[int]]:
    """The new tokens of each prompt, in the prompts' order."""
    return [tokens for _, tokens in sorted(generate_tokens(model, prompts, max_new_tokens, stop_tokens, label))]


def _run(
    model: Model,
    inputs: Inputs,
    count: int,
    limit: int,
    stop_tokens: Collection[int],
    advance: progress.Advance,
) -> list[list[int]]:
    decoder, params = model.decoder, model.params["decoder"]
    answers: list[list[int]] = [[] for _ in range(count)]
    running = list(range(count))
    state = _prefill(decoder, limit, params, shard_batch(inputs, model.mesh))
    for step in range(1, limit + 1):
        tokens = np.asarray(state.token).tolist()
        for row in running:
            answers[row].append(tokens[row])
        running = [row for row in running if tokens[row] not in stop_tokens]
        if not running or step == limit:
            advance(limit - step + 1)
            break
        state = _step(decoder, params, state)
        advance(1)
    return answers


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prefill(decoder: Decoder, room: int, params: Tree, inputs: Inputs) -> _State:
    bound = decoder.bind({"params": params})
    x = bound.embed_mixed(inputs.token_ids, inputs.is_image, inputs.image_features)
    positions = jnp.cumsum(inputs.visible, axis=1) - 1
    empty = KVCache.empty(decoder.config, x.shape[0], x.shape[1], x.dtype)
    hidden, cache = bound(x, positions, causal_mask(inputs.visible), empty)
    assert cache
    visible = jnp.pad(inputs.visible, ((0, 0), (0, room)))
    return _State(bound.unembed(hidden[:, -1]).argmax(-1), positions[:, -1] + 1, visible, cache.grown(room))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step(decoder: Decoder, params: Tree, state: _State) -> _State:
    bound = decoder.bind({"params": params})
    visible = state.visible.at[:, state.cache.length].set(True)
    x = bound.embed_text(state.token[:, None])
    hidden, cache = bound(x, state.position[:, None], visible[:, None], state.cache)
    assert cache
    return _State(bound.unembed(hidden[:, 0]).argmax(-1), state.position + 1, visible, cache)
