"""The method that applies a function which the user passed as `frism_jax.merge(method=function)`."""

import dataclasses
from collections.abc import Set

import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.layout import Slot
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.update import Operands, TensorUpdate
from frism_jax.methods.base import FittedMerge, MergeContext, MergeMethod, Needs, donor_weights
from frism_jax.methods.hooks import Tensor
from frism_jax.recipes import MergeOptions

_NO_FUNCTION = "The method 'custom' stands for a function. Pass it from Python: merge(method=function)."


@dataclasses.dataclass(frozen=True)
class UserFunction(MergeMethod):
    """Stands for a function that is passed from Python, as `merge(method=function)`."""

    min_fusion_members = None

    def check(self, options: MergeOptions, given: Set[str]) -> None:
        """Refuses the method's name without a function."""
        if "method" not in options.custom_functions:
            raise InputError(_NO_FUNCTION)

    def needs(self, options: MergeOptions) -> Needs:
        """Asks for all that a `Tensor` holds."""
        return Needs(donor_weights=True, vlm_delta=True, whole_tensors=True)

    def fit(self, context: MergeContext) -> FittedMerge:
        """Returns the function as an update. It may have state, so an interrupted merge starts again."""
        alignment = context.alignment
        function = context.hooks.method
        if function is None:
            raise InputError(_NO_FUNCTION)

        def update(operands: Operands, scale: Float[Array, ""], slot: Slot, window: Window) -> Matrix:
            # The executor hands over every tensor as a matrix, but the user sees the checkpoint's shape.
            shape = alignment.vlm.spec(slot).shape
            weighted = zip(donor_weights(alignment, context.options, slot), operands.deltas, strict=True)
            tensor = Tensor(
                name=alignment.vlm.names[slot],
                layer=slot.layer,
                module=slot.module,
                weight=operands.weight.reshape(shape),
                deltas=[(weight * delta).reshape(shape) for weight, delta in weighted],
                vlm_delta=operands.vlm_delta.reshape(shape),
            )
            change = function(tensor)
            returned = getattr(change, "shape", type(change).__name__)
            if returned != shape:
                raise InputError(
                    f"Your method returned {returned} for {tensor.name}. Return what to add to it, of shape {shape}."
                )
            return scale * jnp.asarray(change, jnp.float32).reshape(operands.weight.shape)

        return FittedMerge(TensorUpdate(update, lambda slot: slot, whole=True), context.options.scale, can_resume=False)
