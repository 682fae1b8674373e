"""The merges that need no data and no decomposition. They stream each tensor in chunks."""

import importlib
from types import SimpleNamespace
from typing import Any

from frism_jax.methods import MERGE_METHODS

PLAIN = {
    name: SimpleNamespace(joining="stock" if name == "model_stock" else "", normalize=name in ("ties", "della"))
    for name, path in MERGE_METHODS.items()
    if ".plain." in path
}


def plain_method(settings: Any, alignment: Any) -> Any:
    return importlib.import_module("frism_jax.methods.recipe").tensor_update(alignment, method=settings.method)
