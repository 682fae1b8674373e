"""The layers that the models are built from. `GatedSVDLinear` and `AdaLNBlock` are public Flax Linen modules.

They are imported on first use, because a merge that runs no model uses `matmul.py` and must not import Flax.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from frism_jax.nn.adaln import AdaLNBlock as AdaLNBlock
    from frism_jax.nn.gated_svd import GatedSVDLinear as GatedSVDLinear

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"adaln": ["AdaLNBlock"], "gated_svd": ["GatedSVDLinear"]}
)
