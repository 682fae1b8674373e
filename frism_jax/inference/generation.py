"""Generation with a KV cache, in a pool of rows. A row that ends takes the next prompt at once."""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from frism_jax import progress
from frism_jax.inference import continuous_batching as pools
from frism_jax.inference.sampling import Sampling
from frism_jax.models.decoder import group_masks
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import AnyMesh, batch_shards, padded_batch_size, tokens_per_batch
from frism_jax.parallel.sharding import local_rows, shard_batch, to_host
from frism_jax.processing.batching import Prompt, batches_by_length, stack_image_indices, stack_prompts

_POOL_TOKENS = 16384
"""Prompt and answer tokens in a device's part of the pool, which bounds the cache's memory."""
_FEWEST_ROWS, _MOST_ROWS = 8, 128
_FIRST_ROOM = 128
"""The cache starts with room for this many new tokens, and doubles when a row fills it."""


def concurrent_sequences(prompts: int, longest: int, mesh: AnyMesh) -> int:
    """How many rows generate side by side, if the longest prompt and answer have `longest` tokens."""
    each = int(np.clip(_POOL_TOKENS // longest, _FEWEST_ROWS, _MOST_ROWS))
    return padded_batch_size(min(prompts, each * batch_shards(mesh)), mesh)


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
    program = pools.DecodeConfig(model.decoder, how or Sampling(), tuple(stop_tokens), model.dtype, model.mesh)
    lengths = np.array([len(prompt) for prompt in prompts])
    limits = np.minimum(max_new_tokens, config.max_length - lengths)
    size = concurrent_sequences(len(prompts), (lengths + limits).max(), model.mesh)
    # If some prompts must wait, they enter in small groups, so that few rows stand idle.
    waiting = collections.deque(
        batches_by_length(lengths.tolist(), tokens_per_batch(model.mesh), size if size >= len(prompts) else size // 4)
    )
    longest = max(length for _, _, length in waiting)
    most = longest + int(limits.max())
    weights = pools.stepping_weights(program, params, size)
    pool = pools.empty(program, weights, size, min(most, longest + _FIRST_ROOM))
    shrink = 2 if len(weights.runs) > 1 else 4  # Each size is compiled, which takes less for a single layer.
    owners: dict[int, int] = {}
    groups = 1 + max(own.owners.max() for own in prompts if own.owners is not None) if on_states else 0
    answers: list[list[int]] = [[] for _ in prompts]

    with progress.task(label or "", int(limits.sum()) if label else 0) as advance:
        while waiting or owners:
            while waiting and len(waiting[0][0]) <= size - len(owners):
                indices, rows, length = waiting.popleft()
                rows, free = padded_batch_size(rows, model.mesh), [row for row in range(size) if row not in owners]
                owners |= dict(zip(free, indices, strict=False))
                entering = [prompts[index] for index in indices]
                inputs = stack_prompts(entering, rows, length, config.feature_width, local_rows(rows, model.mesh))
                padding = rows - len(indices)  # Such rows are sent past the pool's end, which drops them.
                members = group_masks(stack_image_indices(entering, rows, length), groups) if on_states else None
                inputs, members = shard_batch((inputs, members), model.mesh)
                new, states = pools.prefill(program, params, inputs, seed, np.pad(indices, (0, padding)), members)
                if on_states:
                    for index, own in zip(indices, to_host(states), strict=False):
                        on_states(index, own)
                pool = pools.admit(program, pool, new, np.pad(free[: len(indices)], (0, padding), constant_values=size))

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

            if max(lengths[index] + len(answers[index]) for index in owners.values()) > pool.capacity:
                pool = pool.grown(min(most, 2 * pool.capacity))
            if not waiting and len(owners) <= size // shrink and padded_batch_size(size // shrink, model.mesh) < size:
                size = padded_batch_size(size // shrink, model.mesh)  # The last long answers go on in a smaller pool.
                pool = pools.keep(program, pool, np.resize(list(owners), size))
                owners = dict(enumerate(owners.values()))
            pool = pools.step(program, weights, pool)


def generate_all(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    label: str = "Answering",
) -> list[list[int]]:
    """The greedy new tokens of each prompt, in the prompts' order."""
    return [tokens for _, tokens in sorted(generate_tokens(model, prompts, max_new_tokens, stop_tokens, label))]
