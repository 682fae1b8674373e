"""A user's own pieces of a merge, passed from Python."""

import contextlib
import dataclasses
import io
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion import hosts
from conversion.errors import InputError
from conversion.layout import Slot
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.streaming import Operands, TensorUpdate
from frism_jax.recipes import MergeRecipe

if TYPE_CHECKING:
    from frism_jax.methods.frism.objective import Gate, Loss


class Tensor(NamedTuple):
    """What your own method sees of one selected tensor. Arrays are float32, in the checkpoint's shape."""

    name: str
    """Its name in the VLM's checkpoint."""
    layer: int | None
    module: str
    """Such as `q_proj`."""
    weight: Float[Array, "*shape"]
    """The VLM's."""
    deltas: list[Float[Array, "*shape"]]
    """Each donor's, less its base's, times the donor's `weight`."""
    vlm_delta: Float[Array, "*shape"]
    """The VLM's, less that of `vlm_base`."""


@dataclasses.dataclass(frozen=True)
class UserHooks:
    gate: "Gate | None"
    loss: "Loss | None"
    method: Callable[[Tensor], Any] | None = None

    def __post_init__(self) -> None:
        if self.gate is not None:
            from frism_jax.methods.frism.objective import Gate

            if not isinstance(self.gate, Gate):
                raise InputError("gate must be a frism_jax.Gate. Wrap your function: Gate(lambda logits, values: ...).")
        if self.loss is not None and not callable(self.loss):
            raise InputError("loss must be a function from frism_jax.Terms to a scalar.")

    def names(self) -> list[str]:
        return [name for name in ("gate", "loss", "method") if getattr(self, name)]

    def fingerprint(self) -> str | None:
        """Covers the functions' code and what they close over, so that an edited one does not resume."""
        if not self.names():
            return None
        from datasets.fingerprint import Hasher

        functions = [*(self.gate or ()), self.loss]
        for hasher in (Hasher.hash, _hash_with_jax):
            with contextlib.suppress(Exception):  # Pickling fails in as many ways as there are objects.
                return hasher(functions)
        progress.warn("Your gate or loss cannot be pickled, so a change would go unseen. This run cannot be resumed.")
        return hosts.from_leader(lambda: uuid.uuid4().hex)


def _hash_with_jax(value: Any) -> str:
    """Neither JAX's types, which stand in annotations, nor its compiled functions can be pickled as they are."""
    import dill

    class Pickler(dill.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, type) and part.__module__.startswith("jax"):
                return repr(part)
            return [part.__wrapped__] if isinstance(part, jax.stages.Wrapped) and hasattr(part, "__wrapped__") else None

    Pickler(buffer := io.BytesIO(), recurse=True).dump(value)
    return digest(buffer.getvalue())


def custom_method(function: Callable[[Tensor], Any], settings: MergeRecipe, alignment: Alignment) -> TensorUpdate:
    def update(operands: Operands, scale: Array, slot: Slot, window: Window) -> Matrix:
        name, shape = alignment.vlm.names[slot], alignment.vlm.spec(slot).shape
        weights = alignment.by_donor("weight", settings.weight, slot)
        deltas = [(weight * delta).reshape(shape) for weight, delta in zip(weights, operands.deltas, strict=True)]
        weight, vlm_delta = operands.weight.reshape(shape), operands.vlm_delta.reshape(shape)
        change = function(Tensor(name, slot.layer, slot.module, weight, deltas, vlm_delta))
        if getattr(change, "shape", None) != shape:
            found = getattr(change, "shape", type(change).__name__)
            raise InputError(f"Your method returned {found} for {name}. Return what to add to it, of shape {shape}.")
        return scale * jnp.asarray(change, jnp.float32).reshape(operands.weight.shape)

    return TensorUpdate(update, lambda slot: slot, whole=True)
