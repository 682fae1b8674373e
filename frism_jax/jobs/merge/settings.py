"""Resolves a merge's recipe, and checks all that can be checked without the models."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from conversion import storage
from conversion.errors import InputError
from conversion.private import full_record
from frism_jax import progress
from frism_jax.methods.plain import PLAIN, steps_of
from frism_jax.recipes import MergeRecipe, make_recipe, read_recipe

_INHERITED: tuple[str, ...] = ("vlm", "donor", "base", "weight", "layers", "modules", "out_dtype")
_CALIBRATION: tuple[str, ...] = (
    "max_pixels",
    "min_pixels",
    "split_images",
    "examples",
    "held_out",
    "describe",
    "max_new_tokens",
)
_CALIBRATION += ("max_length",)
_INHERITED += ("seed", *_CALIBRATION)
_BY_DONOR = ("weight", "density", "gamma", "epsilon")
_TRAINING: tuple[str, ...] = (
    "rank",
    "alpha",
    "beta",
    "gating",
    "donor_prompts",
    "steps",
    "batch_size",
    "learning_rate",
)
_TRAINING += ("donor_pictured", "accumulate", "profile")
_OWN_KEYS = {
    "frism": ("weight",),
    "spectral_band": ("weight", "band"),
    "frank": ("weight", "vlm_base", "frank_k"),
    "ip_merging": ("weight", "vlm_base", "ip_threshold", "ip_top", "ip_rank", "ip_temperature", "ip_power"),
    "custom": ("weight", "vlm_base"),
}
_SOME_METHODS = {*_TRAINING, *_BY_DONOR, "normalize", "rescale", "vlm_role"}.union(*_OWN_KEYS.values())
_WITH_DONOR_PROMPTS = {"beta": 1.5, "donor_pictured": 0.5}
"""The study's choice. `MergeRecipe`'s own defaults name the saved state of every other run, so they must not change."""
DEFAULT_KL_BUDGET = 0.05
"""For FRISM, where the recipe says nothing of how much is to go in."""


def trains(settings: MergeRecipe) -> bool:
    return settings.method == "frism" and not settings.gates


def fits_decay(settings: MergeRecipe) -> bool:
    return settings.method == "frank" and settings.frank_k is None


def runs_model(settings: MergeRecipe) -> bool:
    return trains(settings) or fits_decay(settings) or bool(settings.data or settings.kl_budget)


def on_weights(settings: MergeRecipe) -> bool:
    return settings.method in PLAIN and PLAIN[settings.method].on_weights


def idle_keys(settings: MergeRecipe) -> set[str]:
    """The keys that only other methods read."""
    own = steps_of(settings).keys if settings.method in PLAIN else _OWN_KEYS[settings.method]
    idle = _SOME_METHODS - {*own, *(_TRAINING if trains(settings) else ())}
    idle |= set() if runs_model(settings) or settings.gates else set(_CALIBRATION)
    idle |= set() if runs_model(settings) else {"mesh", "compute_dtype", "fused_attention"}
    return idle | ({"ip_threshold"} if settings.ip_top is not None else set())


def resolve_recipe(
    recipe: str | os.PathLike[str] | None, keys: Mapping[str, Any], customs: Sequence[str], quiet: bool = False
) -> MergeRecipe:
    """`quiet` is for keys that several methods share, of which each reads only some."""
    values = {**read_recipe(recipe), **keys}
    settings = make_recipe(MergeRecipe, values)
    if settings.gates:
        settings = make_recipe(MergeRecipe, _inherited(settings) | values)
    elif trains(settings) and settings.donor_prompts:
        settings = make_recipe(MergeRecipe, _WITH_DONOR_PROMPTS | ({} if settings.kl_budget else {"alpha": 0}) | values)
    elif trains(settings) and not customs and values.keys().isdisjoint({"scale", "kl_budget"}):
        settings = dataclasses.replace(settings, kl_budget=DEFAULT_KL_BUDGET)
    _check_models(settings)
    if trains(settings) and (absent := [name for name in settings.custom_functions if name not in customs]):
        raise InputError(
            f"This recipe was made with a custom {' and '.join(absent)}, which a file cannot hold. Pass it again, as "
            f"in frism_jax.merge(recipe, {absent[0]}=...). For plain FRISM, set custom_functions=[]."
        )
    settings = dataclasses.replace(settings, custom_functions=tuple(customs))  # type: ignore[arg-type]
    if settings.method != "frism" and settings.gates:
        raise InputError(f"The method {settings.method} has no gates. Leave out --gates.")
    if settings.method == "custom" and "method" not in customs:
        raise InputError("The method 'custom' stands for a function. Pass it from Python: merge(method=function).")
    if settings.method == "spectral_band" and not settings.band:
        raise InputError("spectral_band needs the directions to keep, largest first. Pass --set band=0-15, say.")
    if not trains(settings) and (trained := [name for name in customs if name != "method"]):
        raise InputError(f"This merge trains nothing, so it cannot use a custom {' or '.join(trained)}.")

    if trains(settings) and settings.batch_size % (parts := settings.accumulate):
        even = ", ".join(str(n) for n in range(1, settings.batch_size + 1) if settings.batch_size % n == 0)
        raise InputError(
            f"batch_size {settings.batch_size} cannot be taken in {parts} equal parts. Set accumulate to one of "
            f"{even}, or batch_size to {-(-settings.batch_size // parts) * parts}."
        )
    if settings.max_length and settings.max_length <= settings.max_new_tokens:
        raise InputError(f"max_length leaves no room for a prompt. Set it above {settings.max_new_tokens}.")

    idle = idle_keys(settings) | ({"out_dtype"} if settings.adapter_rank else set())
    if not quiet and (unused := sorted(key for key in idle if getattr(settings, key) != getattr(MergeRecipe, key))):
        progress.warn(f"These keys have no effect on this {settings.method} merge: {', '.join(unused)}.")
    if on_weights(settings) and "scale" not in values and not settings.kl_budget and settings.vlm not in settings.donor:
        raise InputError(
            f"{settings.method} needs a scale: at 1 the donor's tensors replace the VLM's. "
            "Pass one, such as --scale 0.1, or a --kl-budget."
        )
    if settings.method in PLAIN and len(settings.donor) == 1 and settings.weight != MergeRecipe.weight:
        steps = steps_of(settings)
        if steps.normalize and steps.vlm_role == "anchor":
            progress.warn(f"{settings.method} divides by the weights, so a lone donor's weight cancels. Use scale.")
    return dataclasses.replace(settings, vlm_base=None) if "vlm_base" in idle else settings


def _check_models(settings: MergeRecipe) -> None:
    for key in ("vlm", "donor"):
        if not getattr(settings, key):
            raise InputError(f"No {key} is named. Pass --vlm, --donor and --base, or a recipe such as smolvlm-256m.")
    donors = len(settings.donor)
    if settings.base and len(settings.base) != donors:
        raise InputError(f"{donors} donors and {len(settings.base)} bases are named. Give each donor its base.")
    for key in _BY_DONOR:
        if (count := len(getattr(settings, key))) not in (1, donors):
            raise InputError(
                f"{key} has {count} entries, but the number of donors is {donors}. Give one for all or one for each; "
                "a gradient over depth goes in a list of its own, as in [[0.2, 0.8]]."
            )


def _inherited(settings: MergeRecipe) -> dict[str, Any]:
    """What exporting saved gates takes from the merge that trained them."""
    folder = storage.as_path(settings.gates or "")
    record = full_record(folder)
    if record.get("command") != "merge" or record["recipe"]["method"] != "frism":
        raise InputError(f"{folder} holds no gates. Name the output folder of a FRISM merge.")
    # Under a new budget the earlier scale is no ceiling, but its shape over depth still holds.
    scale = record["recipe"]["scale"] if settings.kl_budget else record["result"]["scale"]
    inherited = {key: record["recipe"][key] for key in _INHERITED if key in record["recipe"]}
    return inherited | ({} if settings.kl_budget and not isinstance(scale, list) else {"scale": scale})
