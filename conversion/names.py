"""Maps PyTorch names and layouts to a Flax tree and back. Every slot is filled exactly once."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from conversion.errors import InputError, some
from conversion.reader import BUFFERS, Tensors
from conversion.writer import round_to

Tree = dict[str, Any]

LINEAR = (1, 0)
"""[out, in] to [in, out]."""
CONV = (2, 3, 1, 0)
"""[out, in, height, width] to [height, width, in, out]."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """One leaf of the tree. A `{}` in `name` is the layer, and such tensors are stacked on axis 0."""

    name: str
    path: str
    axes: tuple[int, ...] | None = None

    def to_flax(self, value: np.ndarray) -> np.ndarray:
        return value.transpose(self.axes) if self.axes else value

    def to_torch(self, value: np.ndarray) -> np.ndarray:
        return value.transpose(np.argsort(self.axes)) if self.axes else value


def linear(name: str, path: str, axes: tuple[int, ...] = LINEAR) -> list[Rule]:
    return [Rule(f"{name}.weight", f"{path}/kernel", axes), Rule(f"{name}.bias", f"{path}/bias")]


def norm(name: str, path: str) -> list[Rule]:
    return [Rule(f"{name}.weight", f"{path}/scale"), Rule(f"{name}.bias", f"{path}/bias")]


class NameTable:
    """Rules bound to one model's tree of shapes. Rules for leaves that the model lacks are dropped."""

    def __init__(self, rules: Sequence[Rule], shapes: Tree) -> None:
        self._shapes = traverse_util.flatten_dict(shapes, sep="/")
        by_path = {rule.path: rule for rule in rules}
        self._names: dict[Rule, list[str]] = {}
        self._slots: dict[str, tuple[Rule, int | None]] = {}
        for path, leaf in self._shapes.items():
            rule = by_path[path]
            layers: Sequence[int | None] = range(leaf.shape[0]) if "{}" in rule.name else [None]
            self._names[rule] = [rule.name.format(layer) for layer in layers]
            self._slots |= {rule.name.format(layer): (rule, layer) for layer in layers}

    def check(self, tensors: Tensors, label: str) -> None:
        """Refuses a checkpoint with tensors missing, left over or of the wrong shape."""
        missing = [name for name in self._slots if name not in tensors.specs]
        extra = [name for name in tensors.specs if name not in self._slots and not name.endswith(BUFFERS)]
        wrong = [
            f"{name} is {tensors.specs[name].shape}, not {self._torch_shape(name)}"
            for name in self._slots
            if name in tensors.specs and tensors.specs[name].shape != self._torch_shape(name)
        ]
        kinds = {"missing": missing, "left over": extra, "wrong shape": wrong}
        if faults := [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]:
            raise InputError(
                f"The weights of {label} do not match its config.json ({'; '.join(faults)}). "
                "Check that the config and the weights come from the same model."
            )

    def _torch_shape(self, name: str) -> tuple[int, ...]:
        rule, layer = self._slots[name]
        shape = self._shapes[rule.path].shape[0 if layer is None else 1 :]
        return rule.to_torch(np.broadcast_to(0, shape)).shape

    def to_tree(self, tensors: Tensors, shardings: Tree, only: Collection[str] | None = None) -> Tree:
        """Reads the tree onto `shardings`, a leaf at a time. `only` keeps the leaves that hold those tensors."""
        placements = traverse_util.flatten_dict(shardings, sep="/")
        leaves = {}
        for rule, names in self._names.items():
            if only is not None and not any(name in only for name in names):
                continue
            like = self._shapes[rule.path]
            leaf = np.empty(like.shape, like.dtype)
            for name, slot in zip(names, leaf if "{}" in rule.name else [leaf], strict=True):
                slot[...] = rule.to_flax(round_to(name, tensors.read(name), like.dtype))
            leaves[rule.path] = jax.block_until_ready(jax.device_put(leaf, placements[rule.path]))
        return traverse_util.unflatten_dict(leaves, sep="/")

    def from_tree(self, tree: Tree) -> dict[str, Callable[[], np.ndarray]]:
        """For each PyTorch name, a function that fetches that tensor from the tree, in float32."""
        leaves = traverse_util.flatten_dict(tree, sep="/")
        found = {path: np.shape(leaf) for path, leaf in leaves.items()}
        wanted = {path: leaf.shape for path, leaf in self._shapes.items()}
        if differing := sorted(path for path in found | wanted if found.get(path) != wanted.get(path)):
            raise InputError(f"The parameters differ from the model's in name or shape: {some(differing)}.")

        def fetch(rule: Rule, layer: int | None) -> np.ndarray:
            leaf = leaves[rule.path]
            return rule.to_torch(np.asarray(leaf if layer is None else leaf[layer], np.float32))

        return {name: functools.partial(fetch, *slot) for name, slot in self._slots.items()}
