"""Tells what has changed in a model since it was loaded, so that cache keys can follow its parameters.

Hashing every weight of a large model takes minutes. A checkpoint has a fingerprint already, and JAX arrays are
immutable, so only the arrays that are no longer the loaded objects have to be hashed.
"""

import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from conversion import storage
from conversion.filenames import ORBAX_MANIFEST, WEIGHT_PATTERNS, matches_any
from frism_jax.cache import digest
from frism_jax.parallel.sharding import to_host

_digests_by_id: dict[int, str] = {}
"""The digest of each JAX array that has been hashed and is still alive."""


class LoadedState:
    """Remembers the arrays, the image encoder's options and the files that a model was loaded with.

    It keeps no JAX array alive.

    Attributes:
        unique_key: A cache key that no other loaded model has.
    """

    def __init__(self, model: Any = None, encoder_options: Any = None, folders: Iterable[Path] = ()) -> None:
        """Takes the model as it was just loaded, and the folders that its weights were read from."""
        self.encoder_options = encoder_options
        self.unique_key = uuid.uuid4().hex
        self._stamps = {path: storage.stamp(path) for folder in folders for path in _weight_files(folder)}
        self._references: dict[str, weakref.ref[jax.Array]] = {}
        self._host_digests: dict[str, str] = {}
        for path, leaf in _leaves_by_path(model).items():
            if isinstance(leaf, jax.Array):
                self._references[path] = weakref.ref(leaf)
            else:  # A NumPy array, such as a soft prompt, can be changed in place.
                self._host_digests[path] = _array_digest(leaf)

    def changes(self, model: Any, is_relevant: Callable[[str], bool]) -> dict[str, str | None]:
        """Returns a digest of each relevant array that was changed or added, and None for each that was removed."""
        leaves = _leaves_by_path(model)
        changes: dict[str, str | None] = {}
        for path in sorted(filter(is_relevant, {*leaves, *self._references, *self._host_digests})):
            if path not in leaves:
                changes[path] = None
            elif path not in self._references or self._references[path]() is not leaves[path]:
                leaf_digest = _array_digest(leaves[path])
                if leaf_digest != self._host_digests.get(path):
                    changes[path] = leaf_digest
        return changes

    def files_were_replaced(self) -> bool:
        """Returns whether a file of weights was rewritten or removed, so that the folder now holds another model."""
        try:
            return any(storage.stamp(path) != stamp for path, stamp in self._stamps.items())
        except FileNotFoundError:
            return True


def _weight_files(folder: Path) -> list[Path]:
    """Returns the files that change when other weights are written to `folder`."""
    candidates = [path for path in folder.iterdir() if matches_any(path.name, WEIGHT_PATTERNS)]
    return [path for path in (*candidates, folder / ORBAX_MANIFEST) if path.is_file()]


def _leaves_by_path(tree: Any) -> dict[str, Any]:
    """Returns the arrays of a tree under paths such as `params/decoder/norm/scale`. Mere shapes are left out."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not isinstance(leaf, jax.ShapeDtypeStruct)
    }


def _array_digest(array: Any) -> str:
    """Hashes an array's content. A JAX array is hashed once, and a NumPy array each time, since it may have changed."""
    if not isinstance(array, jax.Array):
        return _hash_by_layer(array)
    if id(array) not in _digests_by_id:
        _digests_by_id[id(array)] = _hash_by_layer(array)
        weakref.finalize(array, _digests_by_id.pop, id(array), None)
    return _digests_by_id[id(array)]


def _hash_by_layer(array: Any) -> str:
    """Hashes a stack of matrices one at a time. An array that is fetched whole keeps its copy on the host."""
    if getattr(array, "ndim", 0) < 3:
        return digest(to_host(array))
    return digest([digest(to_host(array[layer])) for layer in range(len(array))])
