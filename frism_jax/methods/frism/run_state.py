"""Names what an interrupted FRISM run leaves in the work folder. A run finds only the state that it would have made."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts
from frism_jax import progress
from frism_jax.cache import Entry, digest
from frism_jax.methods.migration import format_1_run_key

_TRAINING_KEYS = ("weight", "gating", "alpha", "beta", "kl_budget", "steps", "batch_size", "learning_rate", "seed")
"""The part of the run key that training reads directly. The other keys act through its inputs, or only on the export,
so a merge that is repeated with another `out_dtype` keeps its trained gates."""


def scale_entry(work_folder: Path, run_key: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> Entry:
    """Returns the file for the scale at which the gates are trained."""
    return Entry(_find(work_folder, run_key, lambda key: f"scale-{digest(key, fingerprints)}.npz"))


def state_folder(work_folder: Path, run_key: Mapping[str, Any], inputs: Sequence[Any]) -> Path:
    """Returns the folder for the training loop's checkpoints. `inputs` identify all else that training depends on."""

    def name_for(key: Mapping[str, Any]) -> str:
        training_values = [key[name] for name in _TRAINING_KEYS]
        return f"state-{digest(training_values, *inputs)}"

    folder = _find(work_folder, run_key, name_for)
    if any(other.name != folder.name for other in work_folder.glob("state-*")):
        progress.log.info("An interrupted run with other settings or inputs was found; it is not resumed.")
    return folder


def _find(work_folder: Path, run_key: Mapping[str, Any], name_for: Callable[[Mapping[str, Any]], str]) -> Path:
    """Returns the path that the run key gives, unless only the path that it gave in recipe format 1 exists."""

    def choose_name() -> str:
        name = name_for(dict(run_key))
        earlier_name = name_for(format_1_run_key(run_key))
        stored = {path.name for path in work_folder.glob("*")}
        return earlier_name if earlier_name in stored and name not in stored else name

    return work_folder / hosts.from_leader(choose_name)
