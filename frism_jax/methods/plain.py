"""The merges that need no data and no spectra, each as a choice of small steps: sparsify, then combine."""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from conversion.errors import InputError
from conversion.layout import Slot
from conversion.source import same_model
from frism_jax.merging.algebra import combine, sparsify
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.streaming import Operands, TensorUpdate
from frism_jax.recipes import MergeRecipe


@dataclasses.dataclass(frozen=True)
class Steps:
    """A method. Everything that shapes the compiled program is a field; the numbers are its arguments."""

    mask: Literal["largest", "between", "random", "ranked"] | None = None
    joining: Literal["sum", "elect", "mean", "slerp", "stock"] = "sum"
    normalize: bool = False
    rescale: sparsify.Rescale = "off"
    vlm_role: Literal["anchor", "voter", "member"] = "anchor"

    @property
    def on_weights(self) -> bool:
        """Whether the method needs no base. Each delta is then a donor less the VLM."""
        return self.joining in ("mean", "slerp")

    @property
    def keys(self) -> list[str]:
        """The recipe keys that this method reads, beyond those common to all."""
        used = {
            "weight": self.joining in ("sum", "elect", "mean"),
            "normalize": self.joining in ("sum", "elect", "mean"),
            "density": self.mask,
            "rescale": self.mask,
            "gamma": self.mask == "between",
            "epsilon": self.mask == "ranked",
            "vlm_role": not self.on_weights,
            "vlm_base": self.vlm_role != "anchor",
        }
        return [key for key, is_used in used.items() if is_used]

    def __call__(self, operands: Operands, scale: Array, numbers: list[dict[str, Any]], window: Window) -> Matrix:
        weight, deltas, vlm_delta = operands
        if self.vlm_role != "anchor":
            deltas = [*deltas, vlm_delta]
        if self.mask:
            deltas = window.each(lambda delta, own: self._sparse(delta, own, window), deltas, numbers)
        weights = [own["weight"] for own in numbers]
        if self.joining == "slerp":
            return combine.slerp(weight, weight + deltas[0], scale, window) - weight
        if self.joining == "stock":
            joined = combine.model_stock(deltas, window)
        elif self.vlm_role == "voter":
            joined = combine.elect(deltas[:-1], weights[:-1], self.normalize, voters=deltas[-1:])
        elif self.joining == "elect":
            joined = combine.elect(deltas, weights, self.normalize)
        else:
            joined = combine.weighted_sum(deltas, weights, self.normalize)
        if self.joining == "mean" and not self.normalize:
            joined += (combine.add_up(weights) - 1) * weight
        return scale * joined - vlm_delta if self.vlm_role == "member" else scale * joined

    def _sparse(self, delta: Matrix, own: dict[str, Any], window: Window) -> Matrix:
        chance = own["density"]
        if self.mask == "largest":
            mask = sparsify.largest(delta, own["kept"], window)
        elif self.mask == "between":
            mask = sparsify.between(delta, own["dropped"], own["kept"], window)
        else:
            if self.mask == "ranked":
                chance = sparsify.chance_by_rank(delta, chance, own["epsilon"])
            mask = sparsify.at_random(delta, chance, own["key"], window)
        return sparsify.keep(delta, mask, self.rescale, jnp.asarray(chance), window)


PLAIN = {
    "task_arithmetic": Steps(),
    "linear": Steps(joining="mean", normalize=True),
    "slerp": Steps(joining="slerp"),
    "model_stock": Steps(joining="stock", vlm_role="member"),
    "ties": Steps("largest", "elect", normalize=True),
    "dare": Steps("random", rescale="l1"),
    "dare_linear": Steps("random", rescale="l1"),
    "dare_ties": Steps("random", "elect", rescale="l1"),
    "della": Steps("ranked", "elect", normalize=True, rescale="l1"),
    "della_linear": Steps("ranked", rescale="l1"),
    "breadcrumbs": Steps("between"),
    "breadcrumbs_ties": Steps("between", "elect"),
}


def steps_of(settings: MergeRecipe) -> Steps:
    """The recipe's method with its switches set, checked as far as can be without the models."""
    steps = PLAIN[settings.method]
    switches = {key: getattr(settings, key) for key in ("normalize", "rescale", "vlm_role") if key in steps.keys}
    steps = dataclasses.replace(steps, **{key: value for key, value in switches.items() if value is not None})
    donors = len(settings.donor)
    if same_model(settings.vlm, settings.vlm_base or next(iter(settings.base), None)):
        if settings.vlm_role not in (None, "anchor") and not steps.on_weights:
            raise InputError(f"{settings.vlm} is its own base, so it has no delta to take part. Leave out vlm_role.")
        steps = dataclasses.replace(steps, vlm_role="anchor")
    if steps.vlm_role == "voter" and steps.joining != "elect":
        raise InputError(f"{settings.method} holds no vote on signs. Set vlm_role to anchor or member.")
    if steps.vlm_role == "member" and settings.kl_budget:
        raise InputError(
            "With vlm_role=member a smaller scale leads to the base, not to the VLM, so no scale can meet "
            "a KL budget. Leave out kl_budget, or set vlm_role=anchor."
        )
    if steps.joining == "slerp" and donors > 1:
        raise InputError(f"slerp joins two models, but {donors + 1} are named. Use linear for more.")
    if steps.joining == "stock" and donors + (steps.vlm_role == "member") < 2:
        raise InputError("model_stock needs two fine-tuned models beside the base. Add a donor.")
    return steps


def plain_method(settings: MergeRecipe, alignment: Alignment) -> TensorUpdate:
    steps = steps_of(settings)
    numbers = {slot: _numbers(steps, settings, alignment, slot) for slot in alignment.slots}
    return TensorUpdate(steps, numbers.__getitem__, by_row=steps.mask == "ranked")


def _numbers(steps: Steps, settings: MergeRecipe, alignment: Alignment, slot: Slot) -> list[dict[str, Any]]:
    """One dictionary for each delta. The VLM's own has weight 1, and is made sparse as the first donor's is."""
    name, entries = alignment.vlm.names[slot], math.prod(alignment.vlm.spec(slot).shape)
    if steps.mask and entries >= 2**31:
        raise InputError(f"{name} has over 2³¹ entries, too many for {settings.method}. Leave it out with modules.")
    donors = len(alignment.pairs)
    weights, *shares = (
        alignment.by_donor(key, getattr(settings, key), slot) if key in steps.keys else [default] * donors
        for key, default in (("weight", 1.0), ("density", 1.0), ("gamma", 0.0), ("epsilon", 0.0))
    )
    if steps.joining == "mean" and steps.normalize and not sum(weights):
        raise InputError(f"The weights of {name} add up to zero, so they cannot be normalised. Change weight.")
    rows = list(zip(weights, *shares, strict=True))
    numbers = []
    for index, (weight, density, gamma, epsilon) in enumerate(
        rows + [(1.0, *rows[0][1:])] * (steps.vlm_role != "anchor")
    ):
        if density in (0, 1):
            epsilon = 0
        elif not epsilon < density < 1 - epsilon:
            raise InputError(
                f"density ± epsilon must lie between 0 and 1, but is {density:g} ± {epsilon:g} for {name}. "
                "Lower epsilon."
            )
        own: dict[str, Any] = {"weight": np.float32(weight)}
        if steps.mask in ("largest", "between"):
            own["dropped"], own["kept"] = map(np.int32, sparsify.trim_counts(entries, density, gamma))
        elif steps.mask:
            own |= {"epsilon": np.float32(epsilon), "key": sparsify.random_key(settings.seed, slot.key, index)}
        numbers.append(own | {"density": np.float32(density)})
    return numbers
