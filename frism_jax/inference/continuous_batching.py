"""The compiled programs of generation: they read prompts into a pool of rows, and add a token to each row."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from conversion.names import Tree
from frism_jax.inference.sampling import Sampling, adjusted, choose
from frism_jax.models.decoder import Decoder, DecoderConfig, KVCache, States, read_pooled
from frism_jax.nn.matmul import FLIPPED, flipped_bytes
from frism_jax.parallel.mesh import AnyMesh, platform
from frism_jax.parallel.sharding import batch_and_heads_spec
from frism_jax.processing.batching import DecoderInputs

_LARGE_LAYER = 10**6
"""From so many parameters on, copying a layer takes a CPU longer than starting a program for it."""


class Sequences(NamedTuple):
    token: Int[Array, " rows"]
    """The newest token, which the cache does not hold yet."""
    position: Int[Array, " rows"]
    made: Int[Array, " rows"]
    """How many new tokens there are."""
    seen: Bool[Array, "rows vocab"]
    keys: PRNGKeyArray


class DecodeState(NamedTuple):
    rows: Sequences
    caches: tuple[KVCache, ...]
    """One for each of the weights' `runs`."""

    @property
    def capacity(self) -> int:
        return self.caches[0].keys.shape[3]

    def grown(self, capacity: int) -> "DecodeState":
        return self._replace(caches=tuple(cache.grown(capacity - self.capacity) for cache in self.caches))


class DecodeWeights(NamedTuple):
    ends: Tree
    """All of the decoder but its layers."""
    runs: tuple[Tree, ...]
    """Stacks of layers, each of which a step takes in one go."""


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    decoder: Decoder
    how: Sampling
    stop: tuple[int, ...]
    dtype: np.dtype
    mesh: AnyMesh


def stepping_weights(program: DecodeConfig, params: Tree, rows: int) -> DecodeWeights:
    """A scan on a CPU copies each layer's weights and cache out of their stacks, which is most of a step's time.

    So there each layer is a run of its own, as a view of the stack. For several rows it is rounded beforehand for mixed
    products, or else flipped if the decoder is small enough to hold twice.
    """
    config, mesh, layers = program.decoder.config, program.mesh, params["layers"]
    weights, entries = _as_one_run(params), sum(stack.size for stack in jax.tree.leaves(layers))
    if not (mesh.size == 1 and platform(mesh) == "cpu" and entries >= _LARGE_LAYER * config.depth):
        return weights

    def layer(stack: Array, index: int) -> Array:
        view = jax.device_put(np.asarray(stack)[index : index + 1], NamedSharding(mesh, PartitionSpec()))
        return view.astype(jnp.bfloat16) if config.mixed and rows > 1 and view.ndim == 3 else view

    runs = (jax.tree.map(functools.partial(layer, index=index), layers) for index in range(config.depth))
    if rows == 1 or config.mixed or program.dtype != np.float32 or not flipped_bytes(entries):
        return weights._replace(runs=tuple(runs))
    head = params["embed"]["embedding"] if config.tied else params["head"]["kernel"].T
    return DecodeWeights(weights.ends | {FLIPPED: head}, tuple(map(_flipped, runs)))


def empty(program: DecodeConfig, weights: DecodeWeights, size: int, capacity: int) -> DecodeState:
    caches = (_empty_cache(program, _depth(run), size, capacity) for run in weights.runs)
    return DecodeState(_empty_rows(program, size), tuple(caches))


@functools.partial(jax.jit, static_argnums=0)
def prefill(
    program: DecodeConfig,
    params: Tree,
    inputs: DecoderInputs,
    seed: int,
    indices: Int[Array, " rows"],
    members: Any = None,
) -> tuple[tuple[Sequences, KVCache], Any]:
    """The rows with their first tokens and their cache, and with `members` the pooled states."""
    bound, (count, length) = program.decoder.bind({"params": params}), inputs.token_ids.shape
    blank = KVCache.empty(program.decoder.config, count, length, program.dtype)
    (hidden, cache), states = (
        (bound.read(inputs, blank), None)
        if members is None
        else read_pooled(program.decoder, params, inputs, blank, members)
    )
    assert cache
    lengths, rows, width = inputs.visible.sum(axis=1), jnp.arange(count), _seen_width(program)
    marked = jnp.where(inputs.visible, inputs.token_ids, width)
    seen = jnp.zeros((count, width), bool).at[rows[:, None], marked].set(True, mode="drop")
    position = jnp.max(inputs.positions, axis=(1, 2), where=inputs.visible[..., None], initial=0)
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(indices)
    start = Sequences(lengths, position, jnp.zeros_like(lengths), seen, keys)
    first = _next(program, bound.unembed(hidden[rows, lengths - 1]), start)
    return _placed((first, cache._replace(length=lengths)), program.mesh), states


def admit(
    program: DecodeConfig, pool: DecodeState, new: tuple[Sequences, KVCache], places: Int[np.ndarray, " rows"]
) -> DecodeState:
    """Rows whose place lies past the pool's end are dropped."""
    caches = (_put(program, cache, new[1], places, run) for run, cache in enumerate(pool.caches))
    return DecodeState(_put(program, pool.rows, new[0], places, 0), tuple(caches))


def keep(program: DecodeConfig, pool: DecodeState, places: Int[np.ndarray, " rows"]) -> DecodeState:
    return DecodeState(
        _taken(program, pool.rows, places), tuple(_taken(program, cache, places) for cache in pool.caches)
    )


def step(program: DecodeConfig, weights: DecodeWeights, pool: DecodeState) -> DecodeState:
    """One more token for each row. `pool` is used up."""
    return (_step if len(weights.runs) > 1 else _whole_step)(program, weights, pool)


def cache_shapes(config: DecoderConfig, rows: int, capacity: int, dtype: jnp.dtype, mesh: AnyMesh) -> KVCache:
    return _on(jax.eval_shape(lambda: KVCache.empty(config, rows, capacity, dtype)), mesh)


def traced(decoder: Decoder, params: Tree, inputs: DecoderInputs, rows: int, capacity: int, mesh: AnyMesh) -> list[Any]:
    """From shapes alone: the programs that read `inputs`, and that take a step in a full pool."""
    program = DecodeConfig(decoder, Sampling(), (), params["embed"]["embedding"].dtype, mesh)
    weights, indices = _as_one_run(params), np.zeros(inputs.token_ids.shape[0], np.int32)
    pool = _on(jax.eval_shape(lambda: empty(program, weights, rows, capacity)), mesh)
    return [prefill.trace(program, params, inputs, 0, indices), _whole_step.trace(program, weights, pool)]


def _as_one_run(params: Tree) -> DecodeWeights:
    return DecodeWeights({name: part for name, part in params.items() if name != "layers"}, (params["layers"],))


def _flipped(run: Tree) -> Tree:
    return {
        name: dict((FLIPPED, x.mT) if key == "kernel" else (key, x) for key, x in own.items())
        for name, own in run.items()
    }


def _depth(run: Tree) -> int:
    return jax.tree.leaves(run)[0].shape[0]


def _sharding(x: Array, mesh: AnyMesh) -> NamedSharding:
    """The cache is split by row and head. Every host sees the rest, and so takes the same decisions."""
    return NamedSharding(
        mesh, PartitionSpec(*((None, *batch_and_heads_spec(mesh, *x.shape[1:3])) if x.ndim == 5 else ()))
    )


def _on(shapes: Any, mesh: AnyMesh) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=_sharding(x, mesh)), shapes)


def _placed(tree: Any, mesh: AnyMesh) -> Any:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, _sharding(x, mesh)), tree)


def _seen_width(program: DecodeConfig) -> int:
    return program.decoder.config.vocab_size if program.how.repetition_penalty != 1 else 1


def _next(program: DecodeConfig, logits: Array, rows: Sequences) -> Sequences:
    logits = adjusted(logits, rows.seen, rows.made, program.how, program.stop)
    token = choose(logits, rows.keys, rows.made, program.how)
    seen = rows.seen.at[jnp.arange(len(token)), token].set(True, mode="drop")
    return Sequences(token, rows.position + 1, rows.made + 1, seen, rows.keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _empty_rows(program: DecodeConfig, size: int) -> Sequences:
    zeros, keys = jnp.zeros(size, jnp.int32), jax.random.split(jax.random.key(0), size)
    return _placed(Sequences(zeros, zeros, zeros, jnp.zeros((size, _seen_width(program)), bool), keys), program.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _empty_cache(program: DecodeConfig, depth: int, size: int, capacity: int) -> KVCache:
    config = dataclasses.replace(program.decoder.config, depth=depth)
    return _placed(KVCache.empty(config, size, capacity, program.dtype), program.mesh)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put(program: DecodeConfig, held: Any, new: Any, places: Int[Array, " rows"], run: Int[Array, ""]) -> Any:
    def put(old: Array, part: Array) -> Array:
        if old.ndim < 5:
            return old.at[places].set(part, mode="drop")
        own = jax.lax.dynamic_slice_in_dim(part, run * len(old), len(old))
        return old.at[:, places, :, : part.shape[3]].set(own, mode="drop")

    return _placed(jax.tree.map(put, held, new), program.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _taken(program: DecodeConfig, held: Any, places: Int[Array, " rows"]) -> Any:
    return _placed(jax.tree.map(lambda x: x[places] if x.ndim < 5 else x[:, places], held), program.mesh)


def _step(program: DecodeConfig, weights: DecodeWeights, pool: DecodeState) -> DecodeState:
    x, caches = _embedded(program, weights.ends, pool.rows.token), []
    for run, cache in zip(weights.runs, pool.caches, strict=True):
        x, cache = _through(program, run, x, pool.rows.position, cache)
        caches.append(cache)
    return DecodeState(_chosen(program, weights.ends, x, pool.rows), tuple(caches))


_whole_step = jax.jit(_step, static_argnums=0, donate_argnums=2)


@functools.partial(jax.jit, static_argnums=0)
def _embedded(program: DecodeConfig, ends: Tree, token: Int[Array, " rows"]) -> States:
    return program.decoder.bind({"params": ends}).embed_text(token[:, None])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _through(
    program: DecodeConfig, run: Tree, x: States, position: Int[Array, " rows"], cache: KVCache
) -> tuple[States, KVCache]:
    part = Decoder(dataclasses.replace(program.decoder.config, depth=_depth(run))).bind({"params": {"layers": run}})
    x, written = part.blocks(x, jnp.broadcast_to(position[:, None, None], (len(x), 1, 3)), None, cache, None)
    return x, _placed(written, program.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _chosen(program: DecodeConfig, ends: Tree, x: States, rows: Sequences) -> Sequences:
    bound = program.decoder.bind({"params": ends})
    return _placed(_next(program, bound.unembed(bound.final_norm(x)[:, 0]), rows), program.mesh)
