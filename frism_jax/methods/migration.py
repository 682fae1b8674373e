"""Reads the recipes and finds the run state that earlier releases stored.

- In format 1, a recipe held the keys of every method.
- Since format 2, a saved recipe and a run key hold the shared keys and those of the chosen method. So a new method
  changes neither for the others.
- Format 3 is the first to have the key `format_version`. Before it, FRISM had only the paper's objective, and the
  built-in data was generated scenes.
- A key that a later release added is missing from a saved recipe of any format. `_ADDED_KEYS` says what it was.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.errors import InputError
from frism_jax.methods import MERGE_METHODS
from frism_jax.methods.declarations import declared_keys, methods_by_key
from frism_jax.methods.recipe import parse_merge_recipe
from frism_jax.recipes.merging import BUILT_IN, BUILT_IN_SCENES, MergeOptions
from frism_jax.recipes.vocabulary import VOCABULARY_KEYS

RECIPE_VERSION = MergeOptions.format_version
_ALWAYS_SAVED_KEYS = frozenset(
    {"compute_dtype", "fused_attention", "vlm_base", "adapter_rank", "data_config", "describe"}
)
"""Every saved recipe has these rarely needed keys, and a recipe that was written by hand hardly has them all."""
_ADDED_KEYS: dict[str, dict[str, Any]] = {
    "frism": {"top_directions": None, "batch_by_image": False},
    "distill": {"batch_by_image": False},
    "della": {"sort_rows": True},
    "della_linear": {"sort_rows": True},
    "ip_merging": {"ip_max_ratio": None},
    "model_stock": {"filter_wise": False},
}
"""The keys that each method has gained within format 3, with the values that do what a merge did before."""
_FORMAT_1_TRAINING_FREE_DEFAULTS = {
    "density": [0.5],
    "gamma": [0.01],
    "epsilon": [0.15],
    "normalize": None,
    "rescale": None,
    "vlm_role": None,
    "band": None,
    "frank_k": None,
    "ip_threshold": 0.4,
    "ip_top": None,
    "ip_rank": 1024,
    "ip_temperature": 32.0,
    "ip_power": 2.0,
}


def is_saved_before_format_3(values: Mapping[str, Any]) -> bool:
    """Returns whether these are the keys of a recipe that a merge saved in format 1 or 2."""
    return "format_version" not in values and values.keys() >= _ALWAYS_SAVED_KEYS


def check_recipe_version(values: Mapping[str, Any]) -> None:
    """Refuses a recipe that a later release saved, whose keys may mean something else."""
    version = values.get("format_version", RECIPE_VERSION)
    if str(version) != str(RECIPE_VERSION):
        raise InputError(
            f"The recipe has format version {version}; this release reads {RECIPE_VERSION}. Upgrade frism-jax."
        )


def upgrade_saved_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe's keys, changed so that a recipe of an earlier format means what it meant.

    An unset `data` stays unset, because setting it would make any merge run the VLM. `resolve_recipe` completes it.
    """
    upgraded = _without_other_methods_keys(values)
    if values.keys() >= _ALWAYS_SAVED_KEYS:
        upgraded = _ADDED_KEYS.get(str(values.get("method")), {}) | upgraded
    if is_saved_before_format_3(values):
        if values.get("method") == "frism":
            upgraded.setdefault("objective", "paper")
        if values.get("data") == BUILT_IN:
            upgraded["data"] = BUILT_IN_SCENES
    return upgraded


def find_run_state(work_folder: Path, run_key: Mapping[str, Any], name_for: Callable[[Mapping[str, Any]], str]) -> Path:
    """Returns the path in `work_folder` that `name_for` gives the run key, or the one that an earlier release left.

    Every host must call it.
    """

    def choose_name() -> str:
        names = [name_for(key) for key in _equivalent_run_keys(run_key)]
        stored = {path.name for path in work_folder.glob("*")}
        return next((name for name in names if name in stored), names[0])

    return work_folder / hosts.from_leader(choose_name)


def _without_other_methods_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe's keys. If it was saved in format 1, those of the other methods are dropped."""
    method = str(values.get("method"))
    is_format_1 = _FORMAT_1_TRAINING_FREE_DEFAULTS.keys() <= values.keys()
    if not is_format_1 or method not in MERGE_METHODS:
        return dict(values)
    chosen_keys = {key.name for key in declared_keys(MERGE_METHODS[method])}
    other_keys = {key.name for key in methods_by_key()} - chosen_keys
    return {key: value for key, value in values.items() if key not in other_keys}


def _equivalent_run_keys(run_key: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the key that names new run state, and then the keys that the same run had in earlier releases."""
    left_out = {"format_version", "batch_by_image"}  # The folders of training state tell the two orders apart.
    left_out |= set(VOCABULARY_KEYS)  # No merge that has run state may set them.
    if run_key.get("top_directions") is None:
        left_out.add("top_directions")
    if run_key.get("objective") == "paper":
        paper = parse_merge_recipe({"method": "frism", "objective": "paper"}).merge_method
        left_out |= {"objective", *paper.unused_keys()}
    present_key = {key: value for key, value in run_key.items() if key not in left_out}

    keys = [present_key]
    if run_key.get("data") == BUILT_IN_SCENES:
        keys += [present_key | {"data": data} for data in (None, BUILT_IN)]
    return keys + [_format_1_run_key(key) for key in keys]


def _format_1_run_key(run_key: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run key that a FRISM run with the same settings had in format 1. No other method kept run state."""
    earlier = {**_FORMAT_1_TRAINING_FREE_DEFAULTS, "mesh": None, "accumulate": 1, "profile": False, **run_key}
    if not run_key.get("donor_prompts"):
        # These two keys have no effect without donor prompts, and had other defaults there.
        for key, default, earlier_default in (("beta", 1.5, 2.0), ("donor_pictured", 0.5, 0.0)):
            if run_key.get(key) == default:
                earlier[key] = earlier_default
    return earlier
