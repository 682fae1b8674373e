"""`pytorch_model.bin`, read by torch with `weights_only`, so that no code in it is run."""

import zipfile
from pathlib import Path

import numpy as np

from conversion import storage
from conversion.errors import InputError
from conversion.reader import check_present
from conversion.source import Source
from conversion.state_dict import StateDictCheckpoint


class PickledFile:
    def __init__(self, source: Source, path: Path) -> None:
        storage.require_local(path, "A model in .bin files")
        try:
            import torch
        except ImportError as error:
            raise InputError(
                f'{source.name} keeps its weights in .bin files, which need torch. Run: pip install ".[torch]"'
            ) from error
        check_present(path)
        fault = f"{path} is damaged, or holds more than tensors by name. Get it again, or save a plain state_dict."
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # The unpickler's errors are of many kinds.
            raise InputError(fault) from error
        if not isinstance(tensors, dict) or not all(
            isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items()
        ):
            raise InputError(fault)
        self._path, self._tensors = path, StateDictCheckpoint(source, tensors)
        self.specs = self._tensors.specs
        self.tied = set(tensors) - set(self.specs)

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        return self._tensors.read_rows(name, rows)

    def paths(self) -> list[Path]:
        return [self._path]
