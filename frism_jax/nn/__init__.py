"""The layers that the models are built from. `GatedSVDLinear` and `AdaLNBlock` are public Flax Linen modules.

They are imported on first use, because a merge that runs no model uses `matmul.py` and must not import Flax.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frism_jax.nn.adaln import AdaLNBlock
    from frism_jax.nn.gated_svd import GatedSVDLinear

__all__ = ["AdaLNBlock", "GatedSVDLinear"]

_DEFINING_MODULES = {"AdaLNBlock": "frism_jax.nn.adaln", "GatedSVDLinear": "frism_jax.nn.gated_svd"}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
