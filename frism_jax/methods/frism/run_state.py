"""Names what an interrupted FRISM run leaves in the work folder. A run finds only the state that it would have made."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frism_jax import progress
from frism_jax.cache import Entry, digest
from frism_jax.methods.migration import find_run_state

_TRAINING_KEYS = ("weight", "gating", "alpha", "beta", "kl_budget", "steps", "batch_size", "learning_rate", "seed")
"""The part of the run key that training reads directly. The other keys act through its inputs, or only on the export,
so a merge that is repeated with another `out_dtype` keeps its trained gates."""


def scale_entry(work_folder: Path, run_key: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> Entry:
    """Returns the file for the scale at which the gates are trained."""
    return Entry(find_run_state(work_folder, run_key, lambda key: f"scale-{digest(key, fingerprints)}.npz"))


def state_folder(work_folder: Path, run_key: Mapping[str, Any], inputs: Sequence[Any]) -> Path:
    """Returns the folder for the training loop's checkpoints. `inputs` identify all else that training depends on."""

    def name_for(key: Mapping[str, Any]) -> str:
        training_values = [key[name] for name in _TRAINING_KEYS]
        return f"state-{digest(training_values, *inputs)}"

    folder = find_run_state(work_folder, run_key, name_for)
    if any(other.name != folder.name for other in work_folder.glob("state-*")):
        progress.log.info("An interrupted run with other settings or inputs was found; it is not resumed.")
    return folder
