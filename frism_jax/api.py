"""Load and save models."""

import os
from pathlib import Path

from jax.sharding import Mesh

from conversion.output import Output, write_record
from conversion.reader import Checkpoint
from conversion.source import locate
from frism_jax.merging.export import export_model
from frism_jax.models.loading import identify, load_model
from frism_jax.models.model import Model


def load(model: str | os.PathLike[str], *, mesh: Mesh | None = None) -> Model:
    """Loads a Hub id (`owner/name`, or `owner/name@revision`) or a Hugging Face folder, in float32.

    `mesh` has the axes "data", "fsdp" and "tensor"; by default the weights are spread over all devices.
    """
    source = locate(model)
    identify(source)  # Refuses an unknown family before its weights are downloaded.
    return load_model(Checkpoint(source), mesh)


def save(model: Model, out: str | os.PathLike[str], *, out_dtype: str | None = None, overwrite: bool = False) -> Path:
    """Writes a Hugging Face folder with the names and side files that the model was loaded with.

    Each tensor is rounded to the dtype that it had, or to `out_dtype`.
    """
    source, export = model.checkpoint.source, export_model(model, out_dtype)
    output = Output(out, [source.folder], overwrite)
    with output.writing() as folder:
        export.write(folder, "These weights were saved with frism-jax and may differ from the original's.")
        write_record(folder, "save", inputs={"model": source.pinned})
    return output.path
