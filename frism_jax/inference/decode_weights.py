"""The decoder's parameters, laid out for decoding one token at a time.

An accelerator takes a whole step as one program, with the parameters as they are. On a CPU, a scan copies each layer's
weights and KV cache out of their stacks, which takes most of a step's time. So there one layer is compiled, and is
called once for each layer on a view of the stacks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from conversion.names import Tree
from frism_jax.models.decoder import DecoderConfig
from frism_jax.nn.matmul import transposed_copy_bytes
from frism_jax.parallel.mesh import AnyMesh, platform

_MIN_UNSTACKED_LAYER = 10**6
"""The number of parameters from which a CPU takes longer to copy a layer than to launch a program for it."""

_Tree = TypeVar("_Tree")


class DecodeWeights(struct.PyTreeNode):
    """The decoder's parameters, with the layers split into consecutive stacks of equal depth."""

    embedding_and_head: Tree
    """Everything but the layers: the embedding, the final norm, and the head if it is not tied."""
    stacks: tuple[Tree, ...]
    """Either one stack of all the layers, or a stack of one for each layer."""
    config: DecoderConfig = struct.field(pytree_node=False)
    """The config with which to run one stack. It has the stack's depth, and says whether the kernels are transposed."""

    @property
    def is_layer_by_layer(self) -> bool:
        """Whether a step launches a program for each layer."""
        return len(self.stacks) > 1


def stacked_weights(config: DecoderConfig, params: Tree) -> DecodeWeights:
    """Returns the parameters as they are, with all layers in one stack."""
    embedding_and_head = {name: subtree for name, subtree in params.items() if name != "layers"}
    return DecodeWeights(embedding_and_head, (params["layers"],), config)


def fastest_weights(config: DecoderConfig, params: Tree, batch: int, mesh: AnyMesh) -> DecodeWeights:
    """Returns the layout in which `batch` sequences decode fastest on `mesh`.

    On a single CPU, large layers are unstacked. For several sequences, their kernels are also rounded in advance if
    the model uses mixed precision, or else transposed if they are in float32 and small enough to hold twice.
    """
    weights = stacked_weights(config, params)
    layer_parameters = sum(stack.size for stack in jax.tree.leaves(params["layers"]))
    is_single_cpu = mesh.size == 1 and platform(mesh) == "cpu"
    if not is_single_cpu or layer_parameters < _MIN_UNSTACKED_LAYER * config.depth:
        return weights

    layers = []
    for index in range(config.depth):
        layers.append(jax.tree.map(functools.partial(_view_of_layer, index=index, mesh=mesh), params["layers"]))
    weights = weights.replace(stacks=tuple(layers), config=dataclasses.replace(config, depth=1))

    if batch == 1:  # A product with a vector needs neither rounding nor repacking.
        return weights
    if config.mixed:
        return weights.replace(stacks=_map_kernels(lambda kernel: kernel.astype(jnp.bfloat16), weights.stacks))
    if params["embed"]["embedding"].dtype == np.float32 and transposed_copy_bytes(layer_parameters):
        return _transposed(weights)
    return weights


def _view_of_layer(stack: Array, index: int, mesh: AnyMesh) -> Array:
    """Returns `stack[index : index + 1]` without a copy. Slicing in JAX would copy, so the slice is taken in NumPy."""
    return jax.device_put(np.asarray(stack)[index : index + 1], NamedSharding(mesh, PartitionSpec()))


def _transposed(weights: DecodeWeights) -> DecodeWeights:
    """Returns a copy with each kernel as [outputs, inputs]. A tied embedding already has that layout."""
    weights = _map_kernels(lambda kernel: kernel.mT, weights)
    return weights.replace(config=dataclasses.replace(weights.config, transposed=True))


def _map_kernels(function: Callable[[Array], Array], tree: _Tree) -> _Tree:
    """Applies `function` to each leaf that is named `kernel`, and leaves biases, norms and the embedding alone."""

    def map_leaf(path: jax.tree_util.KeyPath, leaf: Array) -> Array:
        return function(leaf) if path[-1].key == "kernel" else leaf

    return jax.tree.map_with_path(map_leaf, tree)
