"""A trained LoRA in PEFT's format."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from conversion import hosts
from conversion.adapter import write_adapter
from frism_jax.models.loading import loaded_names
from frism_jax.models.model import Model
from frism_jax.nn.gated_svd import GatedDelta
from frism_jax.parallel.sharding import to_host


def write_lora(folder: Path, model: Model, stages: Sequence[Mapping[str, GatedDelta]]) -> None:
    """The factors of several stages stand side by side."""
    stages, source, names = to_host(list(stages)), model.checkpoint.source, loaded_names(model)
    tuned = {path for own in stages for path in own}
    slots = {names[name]: (rule.path, layer) for name, (rule, layer) in model.table.slots.items() if rule.path in tuned}
    shapes = {names[name]: model.checkpoint.specs[name].matrix for name in names if names[name] in slots}
    rank = sum(max(delta.gates.shape[1] for delta in own.values()) for own in stages)

    def factors(name: str) -> tuple[np.ndarray, np.ndarray]:
        (path, layer), (outputs, inputs) = slots[name], shapes[name]
        parts = [own[path] for own in stages if path in own]
        up = np.concatenate([own.right[layer] * own.gates[layer][:, None] for own in parts]).T
        down = np.concatenate([own.left[layer].T for own in parts])
        if rank > min(outputs, inputs):
            return (
                (np.eye(outputs, dtype="f4"), up @ down)
                if outputs < inputs
                else (up @ down, np.eye(inputs, dtype="f4"))
            )
        return np.pad(up, [(0, 0), (0, rank - len(down))]), np.pad(down, [(0, rank - len(down)), (0, 0)])

    hosts.from_leader(lambda: write_adapter(folder, source, shapes, rank, factors))
