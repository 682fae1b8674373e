"""Reads `pytorch_model.bin`. torch unpickles it with `weights_only`, so that no code in it is run."""

import zipfile
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.errors import InputError
from conversion.source import Source
from conversion.state_dict_store import StateDictStore
from conversion.tensor_file import check_fetched


class PickledFile(StateDictStore):
    """One .bin file of the model `source`, as a `TensorStore`."""

    def __init__(self, source: Source, path: Path) -> None:
        super().__init__(_load_state_dict(path, source.name), source.config)
        self._path = path

    def paths(self) -> list[Path]:
        """Returns the files that hold the tensors."""
        return [self._path]


def _load_state_dict(path: Path, model_name: str) -> dict[str, Any]:
    """Returns the file's torch tensors by name. They are mapped into memory if the file's format allows it."""
    storage.require_local(path, "A model in .bin files")
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f'{model_name} keeps its weights in .bin files, which need torch. Run: pip install ".[torch]"'
        ) from error
    check_fetched(path)
    message = f"{path} is damaged, or holds more than tensors by name. Get it again, or save a plain state_dict."
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # The unpickler's errors are of many kinds.
        raise InputError(message) from error
    if not isinstance(content, dict):
        raise InputError(message)
    if not all(isinstance(name, str) and torch.is_tensor(value) for name, value in content.items()):
        raise InputError(message)
    return content
