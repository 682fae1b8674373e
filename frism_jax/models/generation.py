"""Generation with a KV cache, in a pool of rows. A row that ends takes the next prompt at once."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from conversion.names import Tree
from frism_jax import progress
from frism_jax.data.batching import Inputs, Prompt, by_length, stack_owners, stack_prompts
from frism_jax.models.decoder import Decoder, DecoderConfig, KVCache, members_of, read_pooled
from frism_jax.models.model import Model
from frism_jax.models.sampling import Sampling, adjusted, choose
from frism_jax.parallel.mesh import AnyMesh, batch_shards, tokens_at_once, whole_batch
from frism_jax.parallel.sharding import by_rows_and_heads, fetch, own_rows, shard_batch

_POOL_TOKENS = 16384
"""Prompt and answer tokens in a device's part of the pool, which bounds the cache's memory."""
_FEWEST_ROWS, _MOST_ROWS = 8, 128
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
    dtype: np.dtype
    mesh: AnyMesh


def pool_size(prompts: int, longest: int, mesh: AnyMesh) -> int:
    """How many rows generate side by side, if the longest prompt and answer have `longest` tokens."""
    each = int(np.clip(_POOL_TOKENS // longest, _FEWEST_ROWS, _MOST_ROWS))
    return whole_batch(min(prompts, each * batch_shards(mesh)), mesh)


def generate_tokens(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],
    stop_tokens: Collection[int],
    label: str | None = "Answering",
    how: Sampling | None = None,
    seed: int = 0,
    on_token: Callable[[int, list[int]], None] = lambda index, tokens: None,
    on_states: Callable[[int, np.ndarray], None] | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's index and new tokens as it ends. A stop token ends an answer and is kept.

    So does the model's longest sequence. `on_token` gets a prompt's index and its answer so far.
    `on_states` gets its index and the mean states of each of its `owners`, as [layers, owners, width].
    """
    if not prompts:
        return
    config, params = model.config.decoder, model.params["decoder"]
    program = _Program(model.decoder, how or Sampling(), tuple(stop_tokens), model.dtype, model.mesh)
    lengths = np.array([len(prompt) for prompt in prompts])
    limits = np.minimum(max_new_tokens, config.max_length - lengths)
    size = pool_size(len(prompts), (lengths + limits).max(), model.mesh)
    # If some prompts must wait, they enter in small groups, so that few rows stand idle.
    waiting = collections.deque(
        by_length(lengths.tolist(), tokens_at_once(model.mesh), size if size >= len(prompts) else size // 4)
    )
    longest = max(length for _, _, length in waiting)
    most = longest + int(limits.max())
    pool = _empty(program, size, min(most, longest + _FIRST_ROOM))
    owners: dict[int, int] = {}
    groups = 1 + max(own.owners.max() for own in prompts if own.owners is not None) if on_states else 0
    answers: list[list[int]] = [[] for _ in prompts]

    with progress.task(label or "", int(limits.sum()) if label else 0) as advance:
        while waiting or owners:
            while waiting and len(waiting[0][0]) <= size - len(owners):
                indices, rows, length = waiting.popleft()
                rows, free = whole_batch(rows, model.mesh), [row for row in range(size) if row not in owners]
                owners |= dict(zip(free, indices, strict=False))
                entering = [prompts[index] for index in indices]
                inputs = stack_prompts(entering, rows, length, config.feature_width, own_rows(rows, model.mesh))
                padding = rows - len(indices)  # Such rows are sent past the pool's end, which drops them.
                members = members_of(stack_owners(entering, rows, length), groups) if on_states else None
                inputs, members = shard_batch((inputs, members), model.mesh)
                new, states = _prefill(program, params, inputs, seed, np.pad(indices, (0, padding)), members)
                if on_states:
                    for index, own in zip(indices, fetch(states), strict=False):
                        on_states(index, own)
                pool = _admit(program, pool, new, np.pad(free[: len(indices)], (0, padding), constant_values=size))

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
            if not waiting and len(owners) <= size // 4 and whole_batch(size // 4, model.mesh) < size:
                size = whole_batch(size // 4, model.mesh)  # The last long answers go on in a smaller pool.
                pool, owners = _keep(program, pool, np.resize(list(owners), size)), dict(enumerate(owners.values()))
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


def cache_shapes(config: DecoderConfig, rows: int, capacity: int, dtype: str, mesh: AnyMesh) -> KVCache:
    cache = jax.eval_shape(lambda: KVCache.empty(config, rows, capacity, jnp.dtype(dtype)))
    return jax.tree.map(lambda x: x.update(sharding=_sharding(x, mesh)), cache)


def traced(decoder: Decoder, params: Tree, inputs: Inputs, rows: int, capacity: int, mesh: AnyMesh) -> list[Any]:
    """From shapes alone: the programs that read `inputs`, and that take a step in a full pool."""
    program = _Program(decoder, Sampling(), (), params["embed"]["embedding"].dtype, mesh)
    pool = jax.tree.map(lambda x: x.update(sharding=_sharding(x, mesh)), _empty.eval_shape(program, rows, capacity))
    indices = np.zeros(inputs.token_ids.shape[0], np.int32)
    return [_prefill.trace(program, params, inputs, 0, indices), _step.trace(program, params, pool)]


def _sharding(x: Array, mesh: AnyMesh) -> NamedSharding:
    """The cache is split by row and head. Every host sees the rest, and so takes the same decisions."""
    return NamedSharding(mesh, PartitionSpec(*((None, *by_rows_and_heads(mesh, *x.shape[1:3])) if x.ndim == 5 else ())))


def _placed(pool: _Pool, mesh: AnyMesh) -> _Pool:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, _sharding(x, mesh)), pool)


def _seen_width(program: _Program) -> int:
    return program.decoder.config.vocab_size if program.how.repetition_penalty != 1 else 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(program: _Program, size: int, capacity: int) -> _Pool:
    zeros, keys = jnp.zeros(size, jnp.int32), jax.random.split(jax.random.key(0), size)
    rows = _Rows(zeros, zeros, zeros, jnp.zeros((size, _seen_width(program)), bool), keys)
    return _placed(_Pool(rows, KVCache.empty(program.decoder.config, size, capacity, program.dtype)), program.mesh)


def _next(program: _Program, logits: Array, rows: _Rows) -> _Rows:
    logits = adjusted(logits, rows.seen, rows.made, program.how, program.stop)
    token = choose(logits, rows.keys, rows.made, program.how)
    seen = rows.seen.at[jnp.arange(len(token)), token].set(True, mode="drop")
    return _Rows(token, rows.position + 1, rows.made + 1, seen, rows.keys)


@functools.partial(jax.jit, static_argnums=0)
def _prefill(
    program: _Program, params: Tree, inputs: Inputs, seed: int, indices: Int[Array, " rows"], members: Any = None
) -> tuple[_Pool, Any]:
    bound, (count, length) = program.decoder.bind({"params": params}), inputs.token_ids.shape
    empty = KVCache.empty(program.decoder.config, count, length, program.dtype)
    (hidden, cache), states = (
        (bound.read(inputs, empty), None)
        if members is None
        else read_pooled(program.decoder, params, inputs, empty, members)
    )
    assert cache
    lengths, rows, width = inputs.visible.sum(axis=1), jnp.arange(count), _seen_width(program)
    marked = jnp.where(inputs.visible, inputs.token_ids, width)
    seen = jnp.zeros((count, width), bool).at[rows[:, None], marked].set(True, mode="drop")
    position = jnp.max(inputs.positions, axis=(1, 2), where=inputs.visible[..., None], initial=0)
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(indices)
    start = _Rows(lengths, position, jnp.zeros_like(lengths), seen, keys)
    first = _next(program, bound.unembed(hidden[rows, lengths - 1]), start)
    return _placed(_Pool(first, cache._replace(length=lengths)), program.mesh), states


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _admit(program: _Program, pool: _Pool, new: _Pool, places: Int[Array, " rows"]) -> _Pool:
    def put(old: Array, part: Array) -> Array:
        if old.ndim < 5:
            return old.at[places].set(part, mode="drop")
        return old.at[:, places, :, : part.shape[3]].set(part, mode="drop")

    return _placed(jax.tree.map(put, pool, new), program.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _keep(program: _Program, pool: _Pool, places: Int[Array, " rows"]) -> _Pool:
    return _placed(jax.tree.map(lambda x: x[places] if x.ndim < 5 else x[:, places], pool), program.mesh)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step(program: _Program, params: Tree, pool: _Pool) -> _Pool:
    bound, rows = program.decoder.bind({"params": params}), pool.rows
    positions = jnp.broadcast_to(rows.position[:, None, None], (len(rows.token), 1, 3))
    hidden, cache = bound(bound.embed_text(rows.token[:, None]), positions, cache=pool.cache)
    assert cache
    return _placed(_Pool(_next(program, bound.unembed(hidden[:, 0]), rows), cache), program.mesh)
