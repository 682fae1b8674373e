"""Finds the files that hold a model's weights, by the rules of transformers, and reads them as one store."""

from pathlib import Path

from conversion import storage
from conversion.errors import USE_FULL_PRECISION, InputError, list_first
from conversion.filenames import INDEX_FILE, NOT_FOR_TRANSFORMERS, ORBAX_MANIFEST, SINGLE_FILE
from conversion.files import read_json
from conversion.orbax_folder import OrbaxFolder
from conversion.source import Source
from conversion.tensor_file import TensorFile
from conversion.tensors import Rows, TensorSpec
from conversion.torch_pickle import PickledFile

_PICKLE_FILE = "pytorch_model.bin"
_QUANTISED_ENDINGS = (".qweight", ".qzeros", ".SCB", ".absmax", ".weight_packed", ".weight_scale", ".weight_scale_inv")

WeightFile = TensorFile | PickledFile | OrbaxFolder


class WeightFiles:
    """A `TensorStore` over a model's safetensors files, .bin files or Orbax folder. It downloads them if need be.

    Attributes:
        file_of: The file that holds each tensor.
    """

    def __init__(self, source: Source) -> None:
        self.file_of = _open_files(source)
        self.specs = {name: file.specs[name] for name, file in self.file_of.items()}
        for name, spec in self.specs.items():
            if _is_quantised(name, spec):
                raise InputError(f"{source.name} is quantised: it holds {name}. {USE_FULL_PRECISION}")

    def read_rows(self, name: str, rows: range) -> Rows:
        """Returns consecutive rows of a tensor, in a new array."""
        return self.file_of[name].read_rows(name, rows)

    def paths(self) -> list[Path]:
        """Returns the files that hold the tensors, sorted."""
        files = set(self.file_of.values())
        return sorted(path for file in files for path in file.paths())


def _is_quantised(name: str, spec: TensorSpec) -> bool:
    is_integer_matrix = name.endswith(".weight") and len(spec.shape) > 1 and not spec.is_float
    return is_integer_matrix or name.endswith(_QUANTISED_ENDINGS)


def _open_files(source: Source) -> dict[str, WeightFile]:
    """Returns the file of each tensor.

    As in transformers, safetensors are preferred to .bin files, a single file is preferred to an index of shards, and
    other files of weights in the folder are ignored.
    """
    if (source.folder / ORBAX_MANIFEST).exists():
        converted = OrbaxFolder(source.folder)
        return dict.fromkeys(converted.specs, converted)

    configured_file = source.config.get("transformers_weights")
    if configured_file not in (None, NOT_FOR_TRANSFORMERS, SINGLE_FILE, INDEX_FILE):
        raise InputError(
            f"The config.json of {source.name} names {configured_file} as transformers_weights, which is not "
            f"supported. Rename that file to {SINGLE_FILE} or {INDEX_FILE}, and remove the key."
        )
    if configured_file == INDEX_FILE:
        return _open_shards(source, source.folder / INDEX_FILE)

    for filename in (SINGLE_FILE, _PICKLE_FILE):
        source.fetch([filename])
        if (source.weights_folder / filename).exists():
            file = _open_file(source, filename)
            return dict.fromkeys(sorted(file.specs), file)
        index = source.folder / f"{filename}.index.json"
        if index.exists():
            return _open_shards(source, index)
    raise InputError(
        f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}, nor .bin files. "
        "Get its weights; in place of GGUF files, use the full-precision model."
    )


def _open_file(source: Source, filename: str) -> WeightFile:
    if filename.endswith(".bin"):
        return PickledFile(source, source.weights_folder / filename)
    return TensorFile(source.weights_folder / filename)


def _read_weight_map(index: Path) -> dict[str, str]:
    """Returns the name of each tensor's shard, as the index lists it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{index} has no weight_map from tensor names to files. Restore the file.")
    shards = sorted(set(weight_map.values()))
    outside = [shard for shard in shards if Path(shard).name != shard or not storage.can_be_path(shard)]
    if outside:
        raise InputError(f"{index} names {list_first(outside)}, outside its folder. Put the shards beside it.")
    return weight_map


def _open_shards(source: Source, index: Path) -> dict[str, WeightFile]:
    """Returns the file of each tensor of a sharded model, once the index and the shards are known to agree."""
    weight_map = _read_weight_map(index)
    shards = sorted(set(weight_map.values()))
    source.fetch(shards)
    files = {shard: _open_file(source, shard) for shard in shards}

    shard_of = {}
    for name, shard in weight_map.items():
        file = files[shard]
        if isinstance(file, PickledFile) and name in file.tied_names:
            continue
        if name not in file.specs:
            raise InputError(f"{index} puts {name} in {shard}, which lacks it. Get the model again.")
        shard_of[name] = shard

    # transformers loads all that a shard holds, whatever the index lists.
    for shard, file in files.items():
        for name in file.specs:
            if shard_of.setdefault(name, shard) != shard:
                raise InputError(f"{name} is in both {shard_of[name]} and {shard} of {source.name}. Get it again.")
    return {name: files[shard_of[name]] for name in sorted(shard_of)}
