"""Maps PyTorch names and layouts to a Flax tree and back. Every slot is filled exactly once."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from flax import traverse_util

from conversion import stacks
from conversion.errors import InputError, list_first
from conversion.reader import BUFFERS, Tensors
from conversion.writer import round_to

Tree = dict[str, Any]

LINEAR = (1, 0)
"""[out, in] to [in, out]."""
CONV = (1, 2, 3, 0)
"""[out, in, height, width] to [in, height, width, out]."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """One leaf of the tree. A `{}` in `name` is the layer, and such tensors are stacked on axis 0."""

    name: str
    path: str
    axes: tuple[int, ...] | None = None
    ones: int = 0
    """How many axes of length 1 the checkpoint puts first."""

    def to_flax(self, value: np.ndarray) -> np.ndarray:
        value = value.reshape(value.shape[self.ones :])
        return value.transpose(self.axes) if self.axes else value

    def to_torch(self, value: np.ndarray) -> np.ndarray:
        return (value.transpose(np.argsort(self.axes)) if self.axes else value)[(None,) * self.ones]


def linear(name: str, path: str, axes: tuple[int, ...] = LINEAR) -> list[Rule]:
    return [Rule(f"{name}.weight", f"{path}/kernel", axes), Rule(f"{name}.bias", f"{path}/bias")]


def norm(name: str, path: str) -> list[Rule]:
    return [Rule(f"{name}.weight", f"{path}/scale"), Rule(f"{name}.bias", f"{path}/bias")]


def rules_for_checkpoint(
    rules: Sequence[Rule], older: Mapping[str, Sequence[str]], stored: Collection[str]
) -> list[Rule]:
    """The rules under the names that a checkpoint has. `older` gives, for a prefix, others to try."""

    def renamed(rule: Rule) -> Rule:
        tried = [old + rule.name.removeprefix(new) for new in older if rule.name.startswith(new) for old in older[new]]
        name = next((name for name in (rule.name, *tried) if name.format(0) in stored), rule.name)
        return dataclasses.replace(rule, name=name)

    return [renamed(rule) for rule in rules]


def _read_layer(tensors: Tensors, rule: Rule, dtype: np.dtype, layer: int) -> np.ndarray:
    name = rule.name.format(layer)
    return rule.to_flax(round_to(name, tensors.read(name), dtype))


class NameTable:
    """Rules bound to one model's tree of shapes. Rules for leaves that the model lacks are dropped."""

    def __init__(self, rules: Sequence[Rule], shapes: Tree, unused: Sequence[str] = ()) -> None:
        self._unused = unused
        self._shapes = traverse_util.flatten_dict(shapes, sep="/")
        by_path = {rule.path: rule for rule in rules}
        self._names: dict[Rule, list[str]] = {}
        self.slots: dict[str, tuple[Rule, int | None]] = {}
        """By tensor name: its rule, and its layer."""
        for path, leaf in self._shapes.items():
            rule = by_path[path]
            layers: Sequence[int | None] = range(leaf.shape[0]) if "{}" in rule.name else [None]
            self._names[rule] = [rule.name.format(layer) for layer in layers]
            self.slots |= {rule.name.format(layer): (rule, layer) for layer in layers}

    def check(self, tensors: Tensors, label: str) -> None:
        """Refuses a checkpoint with tensors missing, left over or of the wrong shape."""
        missing = [name for name in self.slots if name not in tensors.specs]
        extra = [name for name in tensors.specs if name not in self.slots and not name.endswith(BUFFERS)]
        extra = [name for name in extra if not any(part in name for part in self._unused)]
        wrong = [
            f"{name} is {tensors.specs[name].shape}, not {self.torch_shape(name)}"
            for name in self.slots
            if name in tensors.specs and tensors.specs[name].shape != self.torch_shape(name)
        ]
        kinds = {"missing": missing, "left over": extra, "wrong shape": wrong}
        if faults := [f"{kind}: {list_first(names)}" for kind, names in kinds.items() if names]:
            raise InputError(
                f"The weights of {label} do not match its config.json ({'; '.join(faults)}). "
                "Check that the config and the weights come from the same model."
            )

    def torch_shape(self, name: str) -> tuple[int, ...]:
        rule, layer = self.slots[name]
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
            read = functools.partial(_read_layer, tensors, rule, like.dtype)
            if "{}" in rule.name:
                leaves[rule.path] = stacks.stack(read, like, placements[rule.path])
            else:
                leaves[rule.path] = stacks.place(read(0), placements[rule.path]).block_until_ready()
        return traverse_util.unflatten_dict(leaves, sep="/")

    def from_tree(self, tree: Tree) -> dict[str, Callable[[], np.ndarray]]:
        """For each PyTorch name, a function that fetches that tensor from the tree, in float32."""
        leaves = traverse_util.flatten_dict(tree, sep="/")
        found = {path: np.shape(leaf) for path, leaf in leaves.items()}
        wanted = {path: leaf.shape for path, leaf in self._shapes.items()}
        if differing := sorted(path for path in found | wanted if found.get(path) != wanted.get(path)):
            raise InputError(f"The parameters differ from the model's in name or shape: {list_first(differing)}.")

        def fetch(rule: Rule, layer: int | None) -> np.ndarray:
            leaf = leaves[rule.path]
            return rule.to_torch(np.asarray(leaf if layer is None else leaf[layer], np.float32))

        return {name: functools.partial(fetch, *slot) for name, slot in self.slots.items()}
