"""Load and save models."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from conversion import storage
from conversion.adapter import locate_runnable
from conversion.card import write_card
from conversion.errors import InputError
from conversion.output import Output
from conversion.reader import Checkpoint
from conversion.record import write_record
from conversion.source import IGVLM_FOLDER, locate, source_at
from conversion.state_dict import StateDictCheckpoint
from frism_jax.merging.export import export_keeping_change, export_model
from frism_jax.methods.igvlm.files import write_igvlm_adapter
from frism_jax.methods.loading import load_model
from frism_jax.methods.visionfuse.files import write_fusion
from frism_jax.models.loading import identify, open_checkpoint
from frism_jax.models.model import Model
from frism_jax.models.soft_prompt import write_soft_prompt


def load(
    model: str | os.PathLike[str],
    *,
    state_dict: Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    dtype: str = "float32",
) -> Model:
    """Loads a Hub id (`owner/name`, or `owner/name@revision`) or a folder, Hugging Face, converted or PEFT's.

    With a `state_dict` of torch tensors or NumPy arrays, `model` supplies only the config and the processor.
    `mesh` has the axes "data", "fsdp" and "tensor"; by default the weights are spread over all devices.
    `dtype`, "float32" or "bfloat16", is that of the parameters and of the activations. "mixed" is float32 with
    matrix products in bfloat16. Logits are float32.
    """
    if dtype not in ("float32", "bfloat16", "mixed"):
        raise InputError(f"dtype must be 'float32', 'bfloat16' or 'mixed', not {dtype!r}.")
    source = locate_runnable(model) if state_dict is None else locate(model)
    identify(source)  # Refuses an unknown family before its weights are downloaded.
    return load_model(
        open_checkpoint(source) if state_dict is None else StateDictCheckpoint(source, state_dict), mesh, dtype
    )


def save(model: Model, out: str | os.PathLike[str], *, out_dtype: str | None = None, overwrite: bool = False) -> Path:
    """Writes a Hugging Face folder with the names and side files that the model was loaded with.

    Each tensor is rounded to the dtype that it had, or to `out_dtype`. If the dtype that it had would erase most
    of the change since loading, the model is written in float32.
    """
    source = model.checkpoint.source
    output = Output(out, source.homes, overwrite)
    export = export_keeping_change(model, out_dtype)
    with output.writing(export.size) as folder:
        export.write(folder)
        storage.remove(folder / IGVLM_FOLDER)
        if model.guide:
            write_igvlm_adapter(folder, model.guide, Checkpoint(source_at(folder)), model.table)
        write_soft_prompt(folder, model.soft)
        write_fusion(
            folder, model.fusion, [(own.checkpoint.source, export_model(own, out_dtype)) for own in model.members]
        )
        note = "These weights were saved with frism-jax and may differ from the original's."
        write_card(folder, note, [("original", source)], "finetune", {})
        write_record(folder, "save", inputs=output.redact({"model": source.pinned}))
    return output.path
