"""Splits a fusion's keys into its own and those of the language model's merge."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from conversion.errors import InputError, suggestion
from conversion.source import same_model
from frism_jax import progress
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.methods.plain import PLAIN
from frism_jax.methods.visionfuse.options import FuseRecipe
from frism_jax.recipes import DeviceOptions, ImageOptions, MergeRecipe, make_recipe

_NOT_HERE = {"vlm", "donor", "vlm_base", "vlm_role", "gates", "adapter_rank", "kl_budget"}
_FRISM = "Fuse first, and then pass the fused model to frism merge as --vlm."


def _keys(*kinds: type) -> set[str]:
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


def resolve_fusion(values: Mapping[str, Any]) -> tuple[FuseRecipe, MergeRecipe]:
    known = _keys(FuseRecipe, MergeRecipe) - _NOT_HERE
    for key in values.keys() - known:
        raise InputError(f"'{key}' is no key of a fusion. {_FRISM if key in _NOT_HERE else suggestion(key, known)}")
    own = make_recipe(FuseRecipe, {key: values[key] for key in values.keys() & _keys(FuseRecipe)})
    if not own.member:
        raise InputError("No member is named. Pass --member for each VLM, and their common language model as --base.")
    if own.crops and len(own.crops) != len(own.member):
        raise InputError(f"There are {len(own.member)} members and {len(own.crops)} crops. Give each a crop, or null.")
    rest = {key: values[key] for key in values.keys() - _keys(FuseRecipe)}
    running = {key: rest.pop(key) for key in rest.keys() & _keys(ImageOptions, DeviceOptions)}
    if not own.merge_llm:
        if idle := sorted(rest.keys() - {"out_dtype", "force"}):
            progress.warn(f"These keys have no effect with merge_llm: false: {', '.join(idle)}.")
        return own, make_recipe(MergeRecipe, rest | running)
    merging = resolve_recipe(None, _merge_keys(own, rest), ())
    checked = make_recipe(MergeRecipe, running)
    return own, dataclasses.replace(merging, **{key: getattr(checked, key) for key in running})


def _merge_keys(own: FuseRecipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """By default the members have equal shares."""
    (first, *others), count = own.member, len(own.member)
    asked = make_recipe(MergeRecipe, {"method": "task_arithmetic", **given})
    method = asked.method
    if method in ("frism", "custom"):
        raise InputError(f"The method {method} cannot merge the members. {_FRISM}")
    if not others and method != "task_arithmetic":
        raise InputError(f"{method} needs a second member. Add one, or leave out method.")
    keys: dict[str, Any] = {"method": method, "vlm": first, "donor": others or [first], "seed": own.seed}
    steps = PLAIN.get(method)
    if method == "linear":
        weights = [1, *asked.weight * (len(others) if len(asked.weight) == 1 else 1)]
        return keys | {"modules": "all", **given, "donor": own.member, "weight": weights}
    if method == "slerp":
        return keys | {"modules": "all", "scale": 0.5, **given}
    if not own.base:
        raise InputError("No base is named. Pass the language model that all members were made from as --base.")
    keys["base"] = [own.base] * len(keys["donor"])
    if steps:
        is_mean = steps.joining == "stock" or (steps.normalize if asked.normalize is None else asked.normalize)
        keys |= {"modules": "all", "scale": 1 if is_mean else 1 / count}
        keys |= {} if same_model(first, own.base) else {"vlm_role": "member"}
    # A lone member is its own donor, and must count once.
    return keys | dict(given) | ({} if others else {"weight": 0})
