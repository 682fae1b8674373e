"""Which tensors are merged: a choice of modules and of layers."""

from collections.abc import Collection, Sequence

from conversion.errors import InputError, suggestion
from conversion.layout import KINDS, Slot
from frism_jax import progress
from frism_jax.recipes.schedules import highest, indices

_PARTS = {"attention": ("attn", "attention"), "mlp": ("mlp", "feed_forward", "ffn", "moe")}
"""Groups of projections, by what the part of the block that holds them is called."""


def _matches(word: str, slot: Slot) -> bool:
    if word == "all":
        return slot.kind != "rest"
    if word in KINDS:
        return slot.kind == word
    if word in _PARTS:
        return slot.kind == "projections" and any(mark in slot.key.split(".")[2] for mark in _PARTS[word])
    return slot.kind not in ("biases", "rest") and slot.module == word


def select(slots: Collection[Slot], depth: int, modules: Sequence[str], layers: str | None) -> list[Slot]:
    """The slots that match any of `modules`. `layers` limits those inside the blocks."""
    known = {"all", *KINDS, *_PARTS, *(slot.module for slot in slots if slot.kind not in ("biases", "rest"))}
    for word in modules:
        if word not in known:
            raise InputError(f"Unknown module '{word}'. {suggestion(word, known)}")
    if layers and highest(layers) >= depth:
        raise InputError(f"layers names layer {highest(layers)}, but the model's layers are 0-{depth - 1}.")
    wanted = {None, *(indices(layers, depth) if layers else range(depth))}
    chosen = [slot for slot in slots if slot.layer in wanted and any(_matches(word, slot) for word in modules)]
    idle = [word for word in modules if word != "rest" and not any(_matches(word, slot) for slot in chosen)]
    tied = " A head that is tied to the embedding is merged as 'embedding'." if "head" in idle else ""
    if not chosen:
        raise InputError(f"The model has no tensor among the modules {', '.join(modules)}. Select others.{tied}")
    if idle:
        progress.warn(f"These modules select no tensor: {', '.join(idle)}.{tied}")
    return chosen
