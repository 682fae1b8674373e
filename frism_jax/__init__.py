"""Make a vision-language model reason better by merging a reasoning LLM into it.

Names are imported on first use, so that `frism --help` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conversion.errors import InputError
    from frism_jax import algebra
    from frism_jax.api import load, save
    from frism_jax.jobs.convert import convert
    from frism_jax.jobs.demo import demo
    from frism_jax.jobs.diagnose import diagnose
    from frism_jax.jobs.eval import eval
    from frism_jax.jobs.fuse import fuse
    from frism_jax.jobs.generate import generate
    from frism_jax.jobs.inspect import inspect
    from frism_jax.jobs.look import look
    from frism_jax.jobs.merge import merge
    from frism_jax.jobs.merge.user_hooks import Tensor
    from frism_jax.jobs.plan import plan
    from frism_jax.jobs.search import search
    from frism_jax.jobs.train import train
    from frism_jax.jobs.verify import verify
    from frism_jax.merging.deltas import delta
    from frism_jax.merging.spectra import Basis, decompose, inject
    from frism_jax.methods.frism.objective import Gate, Terms
    from frism_jax.models.model import Model

__all__ = [
    "Basis",
    "Gate",
    "InputError",
    "Model",
    "Tensor",
    "Terms",
    "algebra",
    "convert",
    "decompose",
    "delta",
    "demo",
    "diagnose",
    "eval",
    "fuse",
    "generate",
    "inject",
    "inspect",
    "load",
    "look",
    "merge",
    "plan",
    "save",
    "search",
    "train",
    "verify",
]

_HOMES = {
    "Basis": "frism_jax.merging.spectra",
    "Gate": "frism_jax.methods.frism.objective",
    "InputError": "conversion.errors",
    "Model": "frism_jax.models.model",
    "Tensor": "frism_jax.jobs.merge.user_hooks",
    "Terms": "frism_jax.methods.frism.objective",
    "convert": "frism_jax.jobs.convert",
    "decompose": "frism_jax.merging.spectra",
    "delta": "frism_jax.merging.deltas",
    "demo": "frism_jax.jobs.demo",
    "diagnose": "frism_jax.jobs.diagnose",
    "eval": "frism_jax.jobs.eval",
    "fuse": "frism_jax.jobs.fuse",
    "generate": "frism_jax.jobs.generate",
    "inject": "frism_jax.merging.spectra",
    "inspect": "frism_jax.jobs.inspect",
    "load": "frism_jax.api",
    "look": "frism_jax.jobs.look",
    "merge": "frism_jax.jobs.merge",
    "plan": "frism_jax.jobs.plan",
    "save": "frism_jax.api",
    "search": "frism_jax.jobs.search",
    "train": "frism_jax.jobs.train",
    "verify": "frism_jax.jobs.verify",
}


def __getattr__(name: str) -> Any:
    if name == "algebra":
        return importlib.import_module("frism_jax.algebra")
    if name not in _HOMES:
        raise AttributeError(f"module 'frism_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
