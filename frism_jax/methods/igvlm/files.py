"""A trained guide, in the folder `igvlm` beside its model's weights."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import Float

from conversion import storage, writer
from conversion.errors import InputError
from conversion.model_files import copy_model_files
from conversion.names import NameTable, Tree
from conversion.reader import SINGLE_FILE, Checkpoint, TensorFile, TensorSpec
from conversion.record import check_version
from conversion.source import IGVLM_FOLDER, Source
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, init_adapter_params
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.models.family import LanguageModel
from frism_jax.parallel.sharding import shard
from frism_jax.recipes import IGVLMOptions, make_recipe

ADAPTER_VERSION = 1
_FILE, _TEXT = f"{IGVLM_FOLDER}/guide.safetensors", f"{IGVLM_FOLDER}/text_encoder"
_SAMPLE = "tower_sample"
_SAMPLED_ENTRIES = 32
_ROUNDING = 0.01
"""A tower that was only stored in another dtype is within this of its sample."""


def _tower_sample(checkpoint: Checkpoint, table: NameTable) -> Float[np.ndarray, "tensors entries"]:
    """The first entries of each tensor of the tower and the projector. Merges change none of them."""
    slots = sorted((rule.path, layer or 0, name) for name, (rule, layer) in table.slots.items())
    firsts = (checkpoint.read_rows(name, range(1)) for path, _, name in slots if not path.startswith("decoder/"))
    return np.stack([np.resize(row.astype(np.float32), _SAMPLED_ENTRIES) for row in firsts])


class StoredAdapter:
    """Opening it reads only headers."""

    def __init__(self, source: Source) -> None:
        if not (source.folder / IGVLM_FOLDER).is_dir():
            raise InputError(f"{source.name} has no folder {IGVLM_FOLDER}. Name the output of an iGVLM training.")
        self._name, self._file = source.name, TensorFile(source.folder / _FILE)
        check_version(self._file.path, self._file.metadata.get("format_version"), ADAPTER_VERSION)
        self.options = make_recipe(IGVLMOptions, json.loads(self._file.metadata["options"]))
        self.text = TextModel.at(Source(f"{source.name}/{_TEXT}", source.folder / _TEXT))

    def check_fit(self, checkpoint: Checkpoint, table: NameTable) -> None:
        kept, found = self._file.read(_SAMPLE), _tower_sample(checkpoint, table)
        sizes = _ROUNDING * np.linalg.norm(kept, axis=1) + 1e-6
        if kept.shape != found.shape or (np.linalg.norm(kept - found, axis=1) > sizes).any():
            raise InputError(
                f"The iGVLM adapter in {self._name} was trained with another vision tower or projector than that of "
                f"{checkpoint.name}. Use it with the model that it was trained on, or a merge of that."
            )

    def read(self, module: LanguageModel) -> Tree:
        """The trained parameters, on the host."""
        like = init_adapter_params.eval_shape(module, self.options, self.text.module.blocks.width, jax.random.key(0))
        shapes = {name: leaf.shape for name, leaf in traverse_util.flatten_dict(like, sep="/").items()}
        if shapes != {name: spec.shape for name, spec in self._file.specs.items() if name != _SAMPLE}:
            raise InputError(f"The tensors of {self._file.path} do not fit its options and its model. Restore it.")
        tensors = {name: writer.round_to(name, self._file.read(name), np.dtype("f4")) for name in shapes}
        return traverse_util.unflatten_dict(tensors, sep="/")

    def load(self, module: LanguageModel, mesh: Mesh, dtype: str) -> IGVLMAdapter:
        params = jax.tree.map(lambda x: x.astype(dtype), shard(self.read(module), mesh))
        return IGVLMAdapter(params, self.text.load(mesh, dtype), self.text, self.options)


def write_igvlm_adapter(folder: Path, guide: IGVLMAdapter, model: Checkpoint, table: NameTable) -> None:
    """`guide.params` must be on this host. `model` is what `folder` holds. The text tower is copied, to stand alone."""
    storage.remove(folder / IGVLM_FOLDER)
    (folder / _TEXT).mkdir(parents=True, exist_ok=True)
    own = {name: np.asarray(x, np.float32) for name, x in traverse_util.flatten_dict(guide.params, sep="/").items()}
    own[_SAMPLE] = _tower_sample(model, table)
    tensors = writer.LazyTensors({name: TensorSpec(x.shape, x.dtype) for name, x in own.items()}, own.__getitem__)
    metadata = {"format_version": str(ADAPTER_VERSION), "options": json.dumps(dataclasses.asdict(guide.options))}
    writer.write_tensor_file(folder / _FILE, tensors, metadata)
    text = guide.text.checkpoint
    kept = writer.LazyTensors({name: text.specs[name] for name in guide.text.table().slots}, text.read)
    writer.write_tensor_file(folder / _TEXT / SINGLE_FILE, kept, {"format": "pt"})
    copy_model_files(text.source, folder / _TEXT)
