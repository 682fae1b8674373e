"""Reads a PyTorch state dict, or a dictionary of NumPy arrays, without importing torch."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from conversion.errors import InputError
from conversion.layout import HEAD
from conversion.tensors import DTYPES, Rows, TensorSpec

_DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}


class StateDictStore:
    """A `TensorStore` over a state dict. `config` is the model's, which says whether its head may be tied.

    Attributes:
        tied_names: The heads that are the embedding itself. They are left out, as in the files that transformers saves.
    """

    def __init__(self, state_dict: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise InputError("state_dict must map names to tensors. Pass model.state_dict().")
        self._tensors = dict(state_dict)
        self.tied_names = _heads_that_share_memory(state_dict) if _may_tie_head(config) else set()
        self.specs = {name: _spec(name, value) for name, value in state_dict.items() if name not in self.tied_names}

    def read_rows(self, name: str, rows: range) -> Rows:
        """Returns consecutive rows of a tensor, in a new array."""
        spec = self.specs[name]
        value = self._tensors[name].reshape(spec.matrix)[rows.start : rows.stop]
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if spec.dtype.name == "bfloat16":  # NumPy cannot take torch's bfloat16, which float32 holds exactly.
                value = value.float()
            value = value.numpy()
        return np.array(value, spec.dtype, order="C")


def _may_tie_head(config: Mapping[str, Any]) -> bool:
    for level in (config, config.get("text_config") or {}):
        if "tie_word_embeddings" in level:
            return bool(level["tie_word_embeddings"])
    return True


def _heads_that_share_memory(state_dict: Mapping[str, Any]) -> set[str]:
    """Returns the names of the language modelling heads whose data is also that of another torch tensor."""
    addresses = {name: value.data_ptr() for name, value in state_dict.items() if hasattr(value, "data_ptr")}
    tensors_at = collections.Counter(addresses.values())
    return {name for name, address in addresses.items() if name.endswith(HEAD) and tensors_at[address] > 1}


def _spec(name: str, value: Any) -> TensorSpec:
    """Returns the spec of a torch tensor or a NumPy array, and refuses any other value."""
    dtype_name = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if getattr(value, "is_meta", False):
        raise InputError(f"{name} in the state dict has no data, since it is on the meta device. Load it first.")
    if dtype_name not in _DTYPES_BY_NAME:
        raise InputError(f"{name} in the state dict is {dtype_name}. Pass full-precision tensors.")
    return TensorSpec(tuple(value.shape), _DTYPES_BY_NAME[dtype_name])
