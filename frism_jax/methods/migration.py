"""Reads what was stored under recipe format 1, in which a recipe held the keys of every method.

In format 2, the present one, a saved recipe and a run key hold the shared keys and those of the chosen method. So a new
method changes neither for the others.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conversion import hosts
from frism_jax.methods import MERGE_METHODS
from frism_jax.methods.declarations import declared_keys, methods_by_key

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


def upgrade_saved_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe file's keys. If it was saved in format 1, those of the other methods are dropped."""
    method = str(values.get("method"))
    is_format_1 = _FORMAT_1_TRAINING_FREE_DEFAULTS.keys() <= values.keys()
    if not is_format_1 or method not in MERGE_METHODS:
        return dict(values)
    chosen_keys = {key.name for key in declared_keys(MERGE_METHODS[method])}
    other_keys = {key.name for key in methods_by_key()} - chosen_keys
    return {key: value for key, value in values.items() if key not in other_keys}


def find_run_state(work_folder: Path, run_key: Mapping[str, Any], name_for: Callable[[Mapping[str, Any]], str]) -> Path:
    """Returns `work_folder / name_for(run_key)`, unless only the path for the run key of format 1 exists.

    Every host must call it.
    """

    def choose_name() -> str:
        name = name_for(dict(run_key))
        earlier_name = name_for(_format_1_run_key(run_key))
        stored = {path.name for path in work_folder.glob("*")}
        return earlier_name if earlier_name in stored and name not in stored else name

    return work_folder / hosts.from_leader(choose_name)


def _format_1_run_key(run_key: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run key that a FRISM run with the same settings had in format 1. No other method kept run state."""
    earlier = {**_FORMAT_1_TRAINING_FREE_DEFAULTS, "mesh": None, "accumulate": 1, "profile": False, **run_key}
    if not run_key.get("donor_prompts"):
        # These two keys have no effect without donor prompts, and had other defaults there.
        for key, default, earlier_default in (("beta", 1.5, 2.0), ("donor_pictured", 0.5, 0.0)):
            if run_key.get(key) == default:
                earlier[key] = earlier_default
    return earlier
