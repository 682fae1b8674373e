"""Tells which parameters of a model were replaced since it was loaded, so that cache keys can follow them.

Hashing every weight of a large model takes minutes. A checkpoint has a fingerprint already, and JAX arrays are
immutable, so only the arrays that are no longer the loaded objects have to be hashed.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from frism_jax.cache import digest
from frism_jax.parallel.sharding import to_host


def _leaves_by_path(tree: Any) -> dict[str, Any]:
    """Returns the arrays of a tree under paths such as `params/decoder/norm/scale`. Mere shapes are left out."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not isinstance(leaf, jax.ShapeDtypeStruct)
    }


class LoadedArrays:
    """Remembers the arrays and the image encoder's options that a model was loaded with. It keeps no array alive."""

    def __init__(self, model: Any = None, encoder_options: Any = None) -> None:
        self._references = {path: weakref.ref(leaf) for path, leaf in _leaves_by_path(model).items()}
        self.encoder_options = encoder_options

    def changes(self, model: Any, is_relevant: Callable[[str], bool]) -> dict[str, str | None]:
        """Returns a digest of each relevant array that was replaced or added, and None for each that was removed."""
        leaves = _leaves_by_path(model)
        changes: dict[str, str | None] = {}
        for path in sorted(filter(is_relevant, leaves.keys() | self._references.keys())):
            if path not in leaves:
                changes[path] = None
            elif path not in self._references or self._references[path]() is not leaves[path]:
                changes[path] = digest(to_host(leaves[path]))
        return changes
