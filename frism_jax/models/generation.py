"""Generation with a KV cache, in a pool of rows. A row that ends takes the next prompt at once."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from conversion.names import Tree
from frism_jax import progress
from frism_jax.data.batching import Inputs, Prompt, by_length, stack_prompts
from frism_jax.models.decoder import Decoder, KVCache
from frism_jax.models.model import Model
from frism_jax.models.sampling import Sampling, adjusted, choose
from frism_jax.parallel.mesh import whole_batch
from frism_jax.parallel.sharding import shard_batch

_POOL_TOKENS = 16384
"""Prompt and answer tokens in the pool, which bounds the cache's memory. It has at least `_FEWEST_ROWS` rows."""
_FEWEST_ROWS, _MOST_ROWS = 8, 128
_PREFILL_TOKENS = 1024
_FIRST_ROOM = 128
"""The cache starts with room for this many new tokens, and doubles when a row fills it."""


class _Rows(NamedTuple):
    token: Int[Array, " rows"]
    """The newest token, which the cache does not hold yet."""
    position: Int[Array, " rows"]
    made: Int[Array, " rows"]
    """How many new tokens there are."""
    seen: Bool[Array, "rows vocab"]
    keys: PRNGKeyArray


class _Pool(NamedTuple):
    rows: _Rows
    cache: KVCache


@dataclasses.dataclass(frozen=True)
class _Program:
    decoder: Decoder
    how: Sampling
    stop: tuple[int, ...]


def generate_tokens(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],
    stop_tokens: Collection[int],
    label: str | None = "Answering",
    how: Sampling | None = None,
    seed: int = 0,
    on_token: Callable[[int, list[int]], None] = lambda index, tokens: None,
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's index and new tokens as it ends. A stop token ends an answer and is kept.

    So does the model's longest sequence. `on_token` gets a prompt's index and its answer so far.
    """
    if not prompts:
        return
    config, params = model.config.decoder, model.params["decoder"]
    program = _Program(model.decoder, how or Sampling(), tuple(stop_tokens))
    lengths = np.array([len(prompt) for prompt in prompts])
    limits = np.minimum(max_new_tokens, config.max_length - lengths)
    size = min(len(prompts), int(np.clip(_POOL_TOKENS // (lengths + limits).max(), _FEWEST_ROWS, _MOST_ROWS)))
    # If some prompts must wait, they enter in small groups, so that few rows stand idle.
    waiting = collections.deque(
        by_length(lengths.tolist(), _PREFILL_TOKENS, size if size == len(prompts) else size // 4)
    )
    longest = max(length for _, _, length in waiting)
    most = longest + int(limits.max())
    pool = _empty(program, size, min(most, longest + _FIRST_ROOM))
    owners: dict[int, int] = {}
    answers: list[list[int]] = [[] for _ in prompts]

    with progress.task(label or "", int(limits.sum()) if label else 0) as advance:
        while waiting or owners:
            while waiting and len(waiting[0][0]) <= size - len(owners):
                indices, rows, length = waiting.popleft()
                rows, free = whole_batch(rows, model.mesh), [row for row in range(size) if row not in owners]
                owners |= dict(zip(free, indices, strict=False))
                inputs = stack_prompts([prompts[index] for index in indices], rows, length, config.feature_width)
                padding = rows - len(indices)  # Such rows are sent past the pool's end, which drops them.
                new = _prefill(program, params, shard_batch(inputs, model.mesh), seed, np.pad(indices, (0, padding)))
                pool = _admit(pool, new, np.pad(free[: len(indices)], (0, padding), constant_values=size))

            tokens = np.asarray(pool.rows.token).tolist()
            for row, index in list(owners.items()):
                answers[index].append(tokens[row])
                on_token(index, answers[index])
                ended = tokens[row] in program.stop or len(answers[index]) == limits[index]
                advance(int(limits[index]) - len(answers[index]) + 1 if ended else 1)
                if ended:
                    del owners[row]
                    yield index, answers[index]
            if not owners:
                continue

            capacity = pool.cache.keys.shape[3]
            if max(lengths[index] + len(answers[index]) for index in owners.values()) > capacity:
                pool = pool._replace(cache=pool.cache.grown(min(most, 2 * capacity) - capacity))
            if not waiting and len(owners) <= size // 4:  # The last long answers go on in a smaller pool.
                size //= 4
                pool, owners = _keep(pool, np.resize(list(owners), size)), dict(enumerate(owners.values()))
            pool = _step(program, params, pool)


def generate_all(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    label: str = "Answering",
) -> list[list[int]]:
    """The greedy new tokens of each prompt, in the prompts' order."""
    return [tokens for _, tokens in sorted(generate_tokens(model, prompts, max_new_tokens, stop_tokens, label))]


def _seen_width(program: _Program) -> int:
    return program.decoder.config.vocab_size if program.how.repetition_penalty != 1 else 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(program: _Program, size: int, capacity: int) -> _Pool:
    zeros, keys = jnp.zeros(size, jnp.int32), jax.random.split(jax.random.key(0), size)
    rows = _Rows(zeros, zeros, zeros, jnp.zeros((size, _seen_width(program)), bool), keys)
    return _Pool(rows, KVCache.empty(program.decoder.config, size, capacity, jnp.float32))


def _next(program: _Program, logits: Array, rows: _Rows) -> _Rows:
    logits = adjusted(logits, rows.seen, rows.made, program.how, program.stop)
    token = choose(logits, rows.keys, rows.made, program.how)
    seen = rows.seen.at[jnp.arange(len(token)), token].set(True, mode="drop")
    return _Rows(token, rows.position + 1, rows.made + 1, seen, rows.keys)


@functools.partial(jax.jit, static_argnums=0)
def _prefill(program: _Program, params: Tree, inputs: Inputs, seed: int, indices: Int[Array, " rows"]) -> _Pool:
    bound, (count, length) = program.decoder.bind({"params": params}), inputs.token_ids.shape
    hidden, cache = bound.read(inputs, KVCache.empty(program.decoder.config, count, length, jnp.float32))
    assert cache
    lengths, rows, width = inputs.visible.sum(axis=1), jnp.arange(count), _seen_width(program)
    marked = jnp.where(inputs.visible, inputs.token_ids, width)
    seen = jnp.zeros((count, width), bool).at[rows[:, None], marked].set(True, mode="drop")
    position = jnp.max(inputs.positions, axis=(1, 2), where=inputs.visible[..., None], initial=0)
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(indices)
    start = _Rows(lengths, position, jnp.zeros_like(lengths), seen, keys)
    return _Pool(_next(program, bound.unembed(hidden[rows, lengths - 1]), start), cache._replace(length=lengths))


@functools.partial(jax.jit, donate_argnums=0)
def _admit(pool: _Pool, new: _Pool, places: Int[Array, " rows"]) -> _Pool:
    def put(old: Array, part: Array) -> Array:
        if old.ndim < 5:
            return old.at[places].set(part, mode="drop")
        return old.at[:, places, :, : part.shape[3]].set(part, mode="drop")

    return jax.tree.map(put, pool, new)


@jax.jit
def _keep(pool: _Pool, places: Int[Array, " rows"]) -> _Pool:
    return jax.tree.map(lambda x: x[places] if x.ndim < 5 else x[:, places], pool)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step(program: _Program, params: Tree, pool: _Pool) -> _Pool:
    bound, rows = program.decoder.bind({"params": params}), pool.rows
    positions = jnp.broadcast_to(rows.position[:, None, None], (len(rows.token), 1, 3))
    hidden, cache = bound(bound.embed_text(rows.token[:, None]), positions, cache=pool.cache)
    assert cache
    return _Pool(_next(program, bound.unembed(hidden[:, 0]), rows), cache)
