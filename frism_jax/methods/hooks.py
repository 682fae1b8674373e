"""The functions that a user may pass to `frism_jax.merge` from Python."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax.training.hooks import OnStep, check_training_hooks, fingerprint_functions


class Tensor(NamedTuple):
    """What a function passed as `method` sees of one selected tensor. Arrays are float32, in the checkpoint's shape."""

    name: str
    """The tensor's name in the VLM's checkpoint."""
    layer: int | None
    """The index of its block, or None outside the blocks."""
    module: str
    """The name of its module, such as `q_proj`."""
    weight: Float[Array, "*shape"]
    """The VLM's tensor."""
    deltas: list[Float[Array, "*shape"]]
    """Each donor's tensor minus its base's, times the donor's `weight`."""
    vlm_delta: Float[Array, "*shape"]
    """The VLM's tensor minus that of `vlm_base`."""


@dataclasses.dataclass(frozen=True)
class UserHooks:
    """The arguments of `frism_jax.merge` that a recipe file cannot hold. That function describes each."""

    gate: Any = None
    loss: Callable[[Any], Any] | None = None
    method: Callable[[Tensor], Any] | None = None
    optimizer: Any = None
    on_step: OnStep | None = None

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise InputError("loss must be a function from frism_jax.Terms to a scalar.")
        check_training_hooks(self.optimizer, self.on_step)

    def names(self) -> list[str]:
        """Returns the names of the given hooks that change the merged weights, for the key `custom_functions`."""
        return [name for name in ("gate", "loss", "method", "optimizer") if getattr(self, name) is not None]

    def fingerprint(self) -> str | None:
        """Returns a digest of the training hooks' code and of what they close over, or None if there are none.

        It is part of the name of the run state, so that a run does not resume with an edited function.
        """
        if not self.names():
            return None
        functions = [*(self.gate or ()), self.loss]
        if self.optimizer is None:
            return fingerprint_functions(functions, "gate or loss")
        return fingerprint_functions([*functions, self.optimizer], "gate, loss or optimizer")
