"""A PyTorch state dict, or a dictionary of NumPy arrays, as a checkpoint."""

import functools
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from conversion.errors import InputError
from conversion.layout import HEAD
from conversion.reader import DTYPES, Checkpoint, TensorSpec
from conversion.source import Source

_TIE = "tie_word_embeddings"
_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}


class StateDictCheckpoint(Checkpoint):
    """`source` supplies the config and the other side files; its weights are neither read nor downloaded."""

    def __init__(self, source: Source, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping):
            raise InputError("state_dict must map names to tensors. Pass model.state_dict().")
        self.source, self._tensors, self.files, self.specs = source, dict(tensors), {}, {}
        places = [value.data_ptr() for value in tensors.values() if hasattr(value, "data_ptr")]
        levels = source.config, source.config.get("text_config") or {}
        may_tie = next((own[_TIE] for own in levels if _TIE in own), True)
        for name, value in tensors.items():
            if may_tie and name.endswith(HEAD) and hasattr(value, "data_ptr") and places.count(value.data_ptr()) > 1:
                continue  # A tied head is the embedding itself, which files store once.
            dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
            if dtype not in _BY_NAME or getattr(value, "is_meta", False):
                raise InputError(f"{name} in the state dict is {dtype}, or has no data. Pass full-precision tensors.")
            self.specs[name] = TensorSpec(tuple(value.shape), _BY_NAME[dtype])

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        spec = self.specs[name]
        value = self._tensors[name].reshape(spec.matrix)[rows.start : rows.stop]
        if hasattr(value, "detach"):  # NumPy cannot take torch's bfloat16, which float32 holds exactly.
            value = value.detach().cpu()
            value = (value.float() if spec.dtype.name == "bfloat16" else value).numpy()
        return np.array(value, spec.dtype, order="C")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tensors in memory can change at any time, so they share no cache entry with any others."""
        return uuid.uuid4().hex
