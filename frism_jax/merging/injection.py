"""Adds gated deltas to a tree of parameters: the merge that FRISM makes, as a pure function."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion.errors import InputError, suggestion
from frism_jax.merging.spectra import Basis, fold, is_basis

_Path = tuple[Any, ...]
"""The keys and list indices that lead from the root of the parameters to a node."""


def inject(params: Any, basis: Any, gates: Any, scale: Any = 1.0) -> Any:
    """Returns `W + scale · U diag(gates · s) Vᵀ` for each matrix W that has a basis (FRISM, arXiv 2601.21187).

    `basis`, `gates` and `scale` may each cover only a part of `params`. A matrix that any of the three leaves out is
    returned as it is.

    Args:
        params: A matrix, a stack of matrices such as [layers, inputs, outputs], or a tree of those.
        basis: What `decompose` returned, for `params` or a subtree of it.
        gates: How open each singular direction is, from 0 (closed) to 1 (open). They are not logits. Pass one number,
            an array that broadcasts to `Basis.values`, or a tree of those with the keys of `params`.
        scale: The paper's λ. Pass one number, an array of [layers], or a tree of those with the keys of `params`.
            In both trees, a number or array in place of a subtree holds for all of that subtree.

    Returns:
        A tree like `params`, computed in float32 and rounded once to each leaf's dtype.

    Raises:
        InputError: If a tree has a key that `params` lacks, or a shape does not fit.

    >>> from frism_jax.merging.spectra import decompose
    >>> basis = decompose(jnp.diag(jnp.array([1.0, 3.0])))
    >>> inject(jnp.zeros((2, 2)), basis, jnp.array([1.0, 0.0])).tolist()
    [[0.0, 0.0], [0.0, 3.0]]
    """
    for name, argument in {"basis": basis, "gates": gates, "scale": scale}.items():
        if argument is None:
            raise InputError(f"{name} is None, so nothing would be added. Pass a value.")
    return _inject_node(params, basis, gates, scale, ())


def _inject_node(params: Any, basis: Any, gates: Any, scale: Any, path: _Path) -> Any:
    """Returns one node of the parameters with the deltas added. None stands for a subtree that was left out."""
    if not isinstance(params, Mapping | list | tuple):
        if basis is None or gates is None or scale is None:
            return params
        return _inject_leaf(params, basis, gates, scale, path)

    if basis is not None and not _is_subtree(basis, params):
        raise InputError(
            f"{_locate('params', path)} is a {type(params).__name__}, but {_locate('basis', path)} is a "
            f"{type(basis).__name__}. Pass what decompose returns for a tree with the keys of params."
        )
    bases_by_key = _children("basis", basis, params, path)
    gates_by_key = _children("gates", gates, params, path)
    scales_by_key = _children("scale", scale, params, path)
    children = {
        key: _inject_node(child, bases_by_key.get(key), gates_by_key.get(key), scales_by_key.get(key), (*path, key))
        for key, child in _as_dict(params).items()
    }
    if isinstance(params, Mapping):
        return children
    is_named_tuple = hasattr(params, "_fields")
    return type(params)(*children.values()) if is_named_tuple else type(params)(children.values())


def _is_subtree(node: Any, params: Any) -> bool:
    """Returns whether `node` has an entry per child of `params`. Beside a dictionary, a list is an array of numbers."""
    if isinstance(node, list | tuple):
        return not isinstance(params, Mapping)
    return isinstance(node, Mapping)


def _as_dict(node: Any) -> dict[Any, Any]:
    return dict(node) if isinstance(node, Mapping) else dict(enumerate(node))


def _children(name: str, node: Any, params: Any, path: _Path) -> dict[Any, Any]:
    """Returns what `node`, a part of the argument `name`, holds for each child of `params`."""
    known_keys = _as_dict(params).keys()
    if not _is_subtree(node, params):
        return dict.fromkeys(known_keys, node)
    children = _as_dict(node)
    for key in children:
        if key not in known_keys:
            advice = suggestion(str(key), map(str, known_keys))
            raise InputError(f"{_locate(name, path)} has the key {key!r}, which params lacks there. {advice}")
    return children


def _inject_leaf(weight: Any, basis: Any, gates: Any, scale: Any, path: _Path) -> Float[Array, "*stack rows columns"]:
    """Returns one matrix, or one stack of matrices, with its gated delta added."""
    if not hasattr(weight, "shape"):
        raise InputError(
            f"{_locate('params', path)} is a {type(weight).__name__}. Pass an array or a tree, such as model.params."
        )
    if not is_basis(basis):
        raise InputError(
            f"{_locate('basis', path)} is a {type(basis).__name__}, not a Basis. Pass what decompose returns."
        )
    delta_shape = (*basis.left.shape[:-1], basis.right.shape[-1])
    if delta_shape != weight.shape:
        raise InputError(
            f"{_locate('basis', path)} is of a delta of shape {delta_shape}, but {_locate('params', path)} has shape "
            f"{weight.shape}. Decompose a delta of the same architecture and layout."
        )
    update = _checked_scale(scale, basis, path) * fold(basis, _checked_gates(gates, basis, path))
    return (update + weight).astype(weight.dtype)


def _checked_gates(gates: Any, basis: Basis, path: _Path) -> Float[Array, "*stack rank"]:
    """Returns the gates with one entry per singular direction."""
    array = _as_array("gates", gates, path)
    padded_shape = (1,) * (basis.values.ndim - array.ndim) + array.shape
    if not _broadcasts(padded_shape, basis.values.shape):
        raise InputError(
            f"The gates for {_locate('params', path)} have shape {array.shape}, which does not broadcast to its "
            f"singular values, {basis.values.shape}. The last axis is the direction, so one gate per layer is "
            "[layers, 1]."
        )
    return jnp.broadcast_to(array, basis.values.shape)


def _checked_scale(scale: Any, basis: Basis, path: _Path) -> Float[Array, "*stack 1 1"]:
    """Returns the scale with one entry per matrix. Its axes are matched with the stack's from the first on."""
    array = _as_array("scale", scale, path)
    stack_shape = basis.values.shape[:-1]
    one_per_matrix = (*stack_shape, 1, 1)
    padded_shape = array.shape + (1,) * (len(one_per_matrix) - array.ndim)
    if not _broadcasts(padded_shape, one_per_matrix):
        if stack_shape:
            advice = f"Pass one number, or one for each of its {stack_shape[0]} layers."
        else:
            advice = "That is a single matrix, so pass one number."
        raise InputError(f"The scale for {_locate('params', path)} has shape {array.shape}. {advice}")
    return jnp.broadcast_to(array.reshape(padded_shape), one_per_matrix)


def _as_array(name: str, value: Any, path: _Path) -> jax.Array:
    """Returns the part of the argument `name` that holds for one leaf, in float32."""
    try:
        return jnp.asarray(value, jnp.float32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"For {_locate('params', path)}, {name} must be a number or an array, not a {type(value).__name__}."
        ) from error


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Returns whether `shape` has the axes of `target`, each at its full size or at size 1."""
    return len(shape) == len(target) and all(size in (1, full) for size, full in zip(shape, target, strict=True))


def _locate(name: str, path: _Path) -> str:
    """Returns the Python expression for a node, such as `params['decoder']['layers']`."""
    return name + "".join(f"[{key!r}]" for key in path)
