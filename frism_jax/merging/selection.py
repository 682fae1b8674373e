"""Chooses the tensors to merge, from the recipe keys `modules` and `layers`.

Each word of `modules` is a group, such as `projections`, `attention` or `all`, or a module's name, such as `q_proj`.
A minus sign before a word excludes its tensors.
"""

from collections.abc import Collection, Sequence

from conversion.errors import InputError, suggestion
from conversion.layout import KINDS, Slot
from frism_jax import progress
from frism_jax.recipes.schedules import expand_ranges, highest_index

_SUBLAYER_SPELLINGS = {
    "attention": ("attn", "attention"),
    "mlp": ("mlp", "feed_forward", "ffn", "moe", "expert", "router", "fc1", "fc2"),
}
"""For each half of a block, the words that different architectures have in its name."""
_GROUPS = {"all", *KINDS, *_SUBLAYER_SPELLINGS}
_DEFAULT_MODULES = ("projections",)


class Selection:
    """The set of slots that `modules` and `layers` describe, for a decoder of `depth` layers. Test it with `in`.

    Attributes:
        included: The words that select tensors. If `modules` has only exclusions, they apply to the projections.
        excluded: The words that exclude tensors, without their minus signs.
    """

    def __init__(self, depth: int, modules: Sequence[str], layers: str | None) -> None:
        if layers and highest_index(layers) >= depth:
            raise InputError(f"layers names layer {highest_index(layers)}, but the model's layers are 0-{depth - 1}.")
        self._layers = set(expand_ranges(layers, depth) if layers else range(depth))
        self.excluded = [word.removeprefix("-") for word in modules if word.startswith("-")]
        self.included = [word for word in modules if not word.startswith("-")]
        if not self.included:
            self.included = list(_DEFAULT_MODULES)

    def __contains__(self, slot: Slot) -> bool:
        """Returns whether the slot is selected. `layers` does not limit the tensors outside the decoder's blocks."""
        if slot.layer is not None and slot.layer not in self._layers:
            return False
        if any(_excludes(word, slot) for word in self.excluded):
            return False
        return any(_includes(word, slot) for word in self.included)


def select(slots: Collection[Slot], depth: int, modules: Sequence[str], layers: str | None) -> list[Slot]:
    """Returns those of a model's `slots` that are selected.

    An unknown word or an empty result raises an `InputError`. A known word that selects nothing gets a warning.
    """
    selection = Selection(depth, modules, layers)
    _check_words(selection.included, {slot.module for slot in slots if _is_selectable_by_module(slot)})
    if selection.excluded:
        path_parts = {part for slot in slots for part in _path_parts(slot)}
        _check_words(selection.excluded, {part for part in path_parts if not part.isdigit()})

    selected = [slot for slot in slots if slot in selection]

    def selects_nothing(word: str) -> bool:
        return not any(_includes(word, slot) for slot in selected)

    # A language model has nothing outside its decoder, and `all,rest` is a fine way to select the whole of one.
    unused_words = [word for word in selection.included if word != "rest" and selects_nothing(word)]
    hint = " A head that is tied to the embedding is merged as 'embedding'." if "head" in unused_words else ""
    if not selected:
        raise InputError(f"The model has no tensor among the modules {', '.join(modules)}. Select others.{hint}")
    if unused_words:
        progress.warn(f"These modules select no tensor: {', '.join(unused_words)}.{hint}")
    return selected


def _includes(word: str, slot: Slot) -> bool:
    if word == "all":
        return slot.kind != "rest"
    if word in KINDS:
        return slot.kind == word
    if word in _SUBLAYER_SPELLINGS:
        if slot.kind != "projections":
            return False
        sublayer = slot.key.split(".")[2]  # The key is `layers.N.SUBLAYER...`.
        return any(spelling in sublayer for spelling in _SUBLAYER_SPELLINGS[word])
    return _is_selectable_by_module(slot) and slot.module == word


def _excludes(word: str, slot: Slot) -> bool:
    """Returns whether `word` is a group of the slot, or any module on its path, such as `experts` or `vision_tower`."""
    return _includes(word, slot) if word in _GROUPS else word in _path_parts(slot)


def _is_selectable_by_module(slot: Slot) -> bool:
    """Returns whether a name such as `q_proj` may select the slot. It selects no bias, and nothing of the ViT."""
    return slot.kind not in ("biases", "rest")


def _path_parts(slot: Slot) -> list[str]:
    return slot.key.removeprefix("/").split(".")


def _check_words(words: Sequence[str], module_names: set[str]) -> None:
    known_words = _GROUPS | module_names
    for word in words:
        if word not in known_words:
            raise InputError(f"Unknown module '{word}'. {suggestion(word, known_words)}")
