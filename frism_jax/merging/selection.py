"""Which tensors are merged: a choice of modules and of layers."""

from collections.abc import Collection, Sequence

from conversion.errors import InputError, suggestion
from conversion.layout import KINDS, Slot
from frism_jax import progress
from frism_jax.recipes.schedules import highest_index, indices

_PARTS = {
    "attention": ("attn", "attention"),
    "mlp": ("mlp", "feed_forward", "ffn", "moe", "expert", "router", "fc1", "fc2"),
}
"""Groups of projections, by what the part of the block that holds them is called."""
_GROUPS = {"all", *KINDS, *_PARTS}


def _matches(word: str, slot: Slot) -> bool:
    if word == "all":
        return slot.kind != "rest"
    if word in KINDS:
        return slot.kind == word
    if word in _PARTS:
        return slot.kind == "projections" and any(mark in slot.key.split(".")[2] for mark in _PARTS[word])
    return slot.kind not in ("biases", "rest") and slot.module == word


def _name_parts(slot: Slot) -> list[str]:
    return slot.key.removeprefix("/").split(".")


def _excludes(word: str, slot: Slot) -> bool:
    """An exclusion names a group, or any module on the tensor's path, such as `experts` or `vision_tower`."""
    return _matches(word, slot) if word in _GROUPS else word in _name_parts(slot)


class Selection:
    """The recipe keys `modules` and `layers`. In `modules`, a minus sign before a word excludes its tensors."""

    def __init__(self, depth: int, modules: Sequence[str], layers: str | None) -> None:
        if layers and highest_index(layers) >= depth:
            raise InputError(f"layers names layer {highest_index(layers)}, but the model's layers are 0-{depth - 1}.")
        self._layers = {None, *(indices(layers, depth) if layers else range(depth))}
        self.excluded = [word.removeprefix("-") for word in modules if word.startswith("-")]
        self.included = [word for word in modules if not word.startswith("-")] or ["projections"]

    def __contains__(self, slot: Slot) -> bool:
        if slot.layer not in self._layers or any(_excludes(word, slot) for word in self.excluded):
            return False
        return any(_matches(word, slot) for word in self.included)


def select(slots: Collection[Slot], depth: int, modules: Sequence[str], layers: str | None) -> list[Slot]:
    """Returns the slots that `modules` selects. `layers` limits those inside the blocks."""
    selection = Selection(depth, modules, layers)
    _check_words(selection.included, {slot.module for slot in slots if slot.kind not in ("biases", "rest")})
    if selection.excluded:
        _check_words(selection.excluded, {part for slot in slots for part in _name_parts(slot) if not part.isdigit()})

    chosen = [slot for slot in slots if slot in selection]
    idle = [word for word in selection.included if word != "rest" and not any(_matches(word, slot) for slot in chosen)]
    tied = " A head that is tied to the embedding is merged as 'embedding'." if "head" in idle else ""
    if not chosen:
        raise InputError(f"The model has no tensor among the modules {', '.join(modules)}. Select others.{tied}")
    if idle:
        progress.warn(f"These modules select no tensor: {', '.join(idle)}.{tied}")
    return chosen


def _check_words(words: Sequence[str], module_names: set[str]) -> None:
    known = _GROUPS | module_names
    for word in words:
        if word not in known:
            raise InputError(f"Unknown module '{word}'. {suggestion(word, known)}")
