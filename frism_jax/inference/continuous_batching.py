"""The compiled programs of generation with continuous batching. `generation.py` schedules them.

The decode batch has a fixed number of slots. `prefill` runs a group of prompts, `insert` puts them into free slots, and
`step` generates one token in every slot. A slot whose sequence has ended goes on computing, and its tokens are ignored.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Key

from conversion.names import Tree
from frism_jax.inference.decode_weights import DecodeWeights, stacked_weights
from frism_jax.inference.sampling import Logits, Sampling, choose_tokens, process_logits
from frism_jax.models.decoder import BlockActivations, Decoder, DecoderConfig, HiddenStates, KVCache, mean_pool
from frism_jax.parallel.mesh import AnyMesh
from frism_jax.parallel.sharding import batch_and_heads_spec
from frism_jax.processing.batching import DecoderInputs

_CACHE_RANK = 5
"""Cached keys and values are the only arrays here with five axes: [layers, batch, kv_heads, capacity, size]."""

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    """What the programs are compiled for, besides their arguments' shapes."""

    decoder: DecoderConfig
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    dtype: np.dtype
    """The dtype of the KV cache."""
    mesh: AnyMesh


class Sequences(NamedTuple):
    """The state of each sequence in a batch, apart from its KV cache."""

    token: Int[Array, " batch"]
    """The newest token, which is not in the cache yet."""
    position: Int[Array, " batch"]
    """That token's rotary position. After an image it can be lower than the token's index."""
    generated: Int[Array, " batch"]
    """How many tokens have been generated."""
    seen: Bool[Array, "batch vocab"]
    """Which tokens have occurred, for the repetition penalty. Without a penalty it has one unused column."""
    random_keys: Key[Array, " batch"]


class Prefilled(NamedTuple):
    """A group of prompts that have been run, each with its first generated token."""

    sequences: Sequences
    cache: KVCache
    pooled_states: Float[Array, "batch layers groups width"] | None
    """The mean of each group of tokens at each block's input, and last after the final norm, if it was asked for."""


class DecodeState(NamedTuple):
    """The decode batch."""

    sequences: Sequences
    caches: tuple[KVCache, ...]
    """A cache for each of `DecodeWeights.stacks`."""

    @property
    def capacity(self) -> int:
        """The number of tokens per slot that the caches have space for."""
        return self.caches[0].capacity

    def grow(self, capacity: int) -> "DecodeState":
        """Returns a copy whose caches have a larger capacity."""
        return self._replace(caches=tuple(cache.grow(capacity) for cache in self.caches))


def empty_state(config: DecodeConfig, weights: DecodeWeights, slots: int, capacity: int) -> DecodeState:
    """Returns a decode batch in which every slot is free."""
    caches = tuple(_empty_cache(config, weights.config, slots, capacity) for _ in weights.stacks)
    return DecodeState(_empty_sequences(config, slots), caches)


@functools.partial(jax.jit, static_argnames="config")
def prefill(
    config: DecodeConfig,
    params: Tree,
    inputs: DecoderInputs,
    seed: int,
    prompt_indices: Int[Array, " batch"],
    pooling_masks: Bool[Array, "batch groups length"] | None = None,
) -> Prefilled:
    """Runs right-padded prompts through the decoder, and chooses the first token of each answer.

    A prompt's random key is derived from `seed` and its index, so its answer does not depend on how it is batched.
    With `pooling_masks`, the hidden states are also averaged over those groups of tokens.
    """
    decoder = Decoder(config.decoder).bind({"params": params})
    batch, length = inputs.token_ids.shape

    def pool_input(block: BlockActivations) -> Array | None:
        return None if pooling_masks is None else mean_pool(block.input, pooling_masks)

    empty_cache = KVCache.empty(config.decoder, batch, length, config.dtype)
    hidden, cache, pooled_inputs = decoder.forward(inputs, cache=empty_cache, capture=pool_input)
    assert cache is not None, "The decoder returns the cache that it is given."
    pooled_states = None
    if pooling_masks is not None:
        pooled_states = jnp.concatenate([pooled_inputs, mean_pool(hidden, pooling_masks)[None]]).swapaxes(0, 1)

    rows = jnp.arange(batch)
    lengths = inputs.visible.sum(axis=1)
    tracked_tokens = _tracked_tokens(config)
    seen_ids = jnp.where(inputs.visible, inputs.token_ids, tracked_tokens)  # Padding is out of range, so it is dropped.
    prompts = Sequences(
        token=inputs.token_ids[rows, lengths - 1],
        position=jnp.max(inputs.positions, axis=(1, 2), where=inputs.visible[..., None], initial=0),
        generated=jnp.zeros_like(lengths),
        seen=jnp.zeros((batch, tracked_tokens), bool).at[rows[:, None], seen_ids].set(True, mode="drop"),
        random_keys=jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(prompt_indices),
    )
    sequences = _append_token(config, decoder.unembed(hidden[rows, lengths - 1]), prompts)
    sequences, cache = _constrain_sharding((sequences, cache._replace(length=lengths)), config.mesh)
    return Prefilled(sequences, cache, pooled_states)


def insert(
    config: DecodeConfig, state: DecodeState, prefilled: Prefilled, slots: Int[np.ndarray, " batch"]
) -> DecodeState:
    """Writes each prefilled sequence into its slot, or drops it if the slot is out of range. `state` is donated."""
    sequences = _write_slots(config, state.sequences, prefilled.sequences, slots, 0)
    caches = [_write_slots(config, cache, prefilled.cache, slots, stack) for stack, cache in enumerate(state.caches)]
    return DecodeState(sequences, tuple(caches))


def select_slots(config: DecodeConfig, state: DecodeState, slots: Int[np.ndarray, " batch"]) -> DecodeState:
    """Returns a decode batch that consists of the given slots, in that order."""
    caches = tuple(_read_slots(config, cache, slots) for cache in state.caches)
    return DecodeState(_read_slots(config, state.sequences, slots), caches)


def step(config: DecodeConfig, weights: DecodeWeights, state: DecodeState) -> DecodeState:
    """Generates one more token in each slot. `state` is donated."""
    if weights.is_layer_by_layer:
        return _step(config, weights, state)
    return _step_as_one_program(config, weights, state)


def cache_shapes(config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype, mesh: AnyMesh) -> KVCache:
    """Returns the shapes and shardings of a KV cache on `mesh`, without allocating it."""
    return _with_shardings(jax.eval_shape(lambda: KVCache.empty(config, batch, capacity, dtype)), mesh)


def trace_programs(
    decoder: DecoderConfig, params: Tree, inputs: DecoderInputs, slots: int, capacity: int, mesh: AnyMesh
) -> list[jax.stages.Traced]:
    """Traces the prefill of `inputs` and a step of the decode batch from shapes alone, for `frism plan`."""
    config = DecodeConfig(decoder, Sampling(), (), params["embed"]["embedding"].dtype, mesh)
    weights = stacked_weights(decoder, params)
    state = _with_shardings(jax.eval_shape(lambda: empty_state(config, weights, slots, capacity)), mesh)
    prompt_indices = np.zeros(inputs.token_ids.shape[0], np.int32)
    return [
        prefill.trace(config, params, inputs, 0, prompt_indices),
        _step_as_one_program.trace(config, weights, state),
    ]


def _step(config: DecodeConfig, weights: DecodeWeights, state: DecodeState) -> DecodeState:
    """Launches a program for the embedding, one for each stack of layers, and one for the head."""
    decoder = Decoder(weights.config)
    hidden = _embed(decoder, weights.embedding_and_head, state.sequences.token)
    caches = []
    for stack, cache in zip(weights.stacks, state.caches, strict=True):
        hidden, cache = _run_stack(config, decoder, stack, hidden, state.sequences.position, cache)
        caches.append(cache)
    sequences = _run_head(config, decoder, weights.embedding_and_head, hidden, state.sequences)
    return DecodeState(sequences, tuple(caches))


_step_as_one_program = jax.jit(_step, static_argnames="config", donate_argnames="state")


@functools.partial(jax.jit, static_argnames="decoder")
def _embed(decoder: Decoder, params: Tree, token: Int[Array, " batch"]) -> HiddenStates:
    return decoder.bind({"params": params}).embed_text(token[:, None])


@functools.partial(jax.jit, static_argnames=("config", "decoder"), donate_argnames="cache")
def _run_stack(
    config: DecodeConfig,
    decoder: Decoder,
    stack: Tree,
    hidden: HiddenStates,
    position: Int[Array, " batch"],
    cache: KVCache,
) -> tuple[HiddenStates, KVCache | None]:
    """Runs one token per sequence through a stack of layers. A text token's three rotary coordinates are equal."""
    positions = jnp.broadcast_to(position[:, None, None], (len(hidden), 1, 3))
    output = decoder.bind({"params": {"layers": stack}}).run_layers(hidden, positions, cache=cache)
    return output.hidden, _constrain_sharding(output.cache, config.mesh)


@functools.partial(jax.jit, static_argnames=("config", "decoder"))
def _run_head(
    config: DecodeConfig, decoder: Decoder, params: Tree, hidden: HiddenStates, sequences: Sequences
) -> Sequences:
    """Turns the last block's output into logits, and appends a token to each sequence."""
    bound = decoder.bind({"params": params})
    logits = bound.unembed(bound.final_norm(hidden)[:, 0])
    return _constrain_sharding(_append_token(config, logits, sequences), config.mesh)


def _append_token(config: DecodeConfig, logits: Logits, sequences: Sequences) -> Sequences:
    """Chooses each sequence's next token from its logits, and advances its state."""
    logits = process_logits(logits, sequences.seen, sequences.generated, config.sampling, config.stop_tokens)
    token = choose_tokens(logits, sequences.random_keys, sequences.generated, config.sampling)
    seen = sequences.seen.at[jnp.arange(len(token)), token].set(True, mode="drop")
    return Sequences(token, sequences.position + 1, sequences.generated + 1, seen, sequences.random_keys)


def _tracked_tokens(config: DecodeConfig) -> int:
    """Returns the number of columns of `Sequences.seen`."""
    return config.decoder.vocab_size if config.sampling.repetition_penalty != 1 else 1


@functools.partial(jax.jit, static_argnames=("config", "slots"))
def _empty_sequences(config: DecodeConfig, slots: int) -> Sequences:
    zeros = jnp.zeros(slots, jnp.int32)
    seen = jnp.zeros((slots, _tracked_tokens(config)), bool)
    random_keys = jax.random.split(jax.random.key(0), slots)
    return _constrain_sharding(Sequences(zeros, zeros, zeros, seen, random_keys), config.mesh)


@functools.partial(jax.jit, static_argnames=("config", "stack_config", "slots", "capacity"))
def _empty_cache(config: DecodeConfig, stack_config: DecoderConfig, slots: int, capacity: int) -> KVCache:
    return _constrain_sharding(KVCache.empty(stack_config, slots, capacity, config.dtype), config.mesh)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="destination")
def _write_slots(
    config: DecodeConfig, destination: _Tree, source: _Tree, slots: Int[Array, " batch"], stack: Int[Array, ""]
) -> _Tree:
    """Copies the rows of a `Sequences` or a `KVCache` into `slots` of another.

    A prefilled cache has all layers, of which only those of the `stack`-th stack are copied.
    """

    def write(old: Array, new: Array) -> Array:
        if old.ndim != _CACHE_RANK:
            return old.at[slots].set(new, mode="drop")
        depth = len(old)
        layers = jax.lax.dynamic_slice_in_dim(new, stack * depth, depth)
        return old.at[:, slots, :, : new.shape[3]].set(layers, mode="drop")

    return _constrain_sharding(jax.tree.map(write, destination, source), config.mesh)


@functools.partial(jax.jit, static_argnames="config")
def _read_slots(config: DecodeConfig, source: _Tree, slots: Int[Array, " batch"]) -> _Tree:
    """Returns the rows `slots` of a `Sequences` or a `KVCache`."""
    selected = jax.tree.map(lambda array: array[:, slots] if array.ndim == _CACHE_RANK else array[slots], source)
    return _constrain_sharding(selected, config.mesh)


def _sharding(array: Any, mesh: AnyMesh) -> NamedSharding:
    """Shards keys and values by sequence and by head.

    Everything else is replicated, so that every host sees the same tokens and makes the same scheduling decisions.
    """
    if array.ndim != _CACHE_RANK:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(None, *batch_and_heads_spec(mesh, *array.shape[1:3])))


def _with_shardings(shapes: _Tree, mesh: AnyMesh) -> _Tree:
    return jax.tree.map(lambda shape: shape.update(sharding=_sharding(shape, mesh)), shapes)


def _constrain_sharding(tree: _Tree, mesh: AnyMesh) -> _Tree:
    return jax.tree.map(lambda array: jax.lax.with_sharding_constraint(array, _sharding(array, mesh)), tree)
