"""LoRA on the attention and MLP matrices of the decoder's blocks, the tower's, or both. Pure."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from conversion.names import Tree
from frism_jax.nn.gated_svd import GatedDelta
from frism_jax.recipes import TrainRecipe

_KEYS_A_PART = 16


def init_factors(params: Tree, stage: TrainRecipe, key: Array) -> Tree:
    """At each tuned kernel's place in `params`: `left`, drawn as peft draws it, and `right`, which is zero."""
    start, rank = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=0), stage.lora_rank

    def factors(kernel: Array, number: int) -> Tree:
        left = start(jax.random.fold_in(key, number), (*kernel.shape[:2], rank))
        return {"kernel": {"left": left, "right": jnp.zeros((len(kernel), rank, kernel.shape[2]))}}

    found = {}
    for place, (part, tuning) in enumerate({"decoder": stage.llm_tuning, "vision": stage.tower_tuning}.items()):
        if tuning == "lora":
            layers = params[part]["layers"]
            names = sorted(name for name, own in layers.items() if isinstance(own, dict) and "kernel" in own)
            numbered = enumerate(names, place * _KEYS_A_PART)
            found[part] = {"layers": {name: factors(layers[name]["kernel"], n) for n, name in numbered}}
    return found


def deltas(factors: Tree, stage: TrainRecipe) -> Tree:
    def delta(own: Tree) -> GatedDelta:
        gates = jnp.full(own["right"].shape[:2], stage.lora_alpha / stage.lora_rank)
        return GatedDelta(own["left"], gates, own["right"])

    return jax.tree.map(delta, factors, is_leaf=lambda node: "left" in node)


def folded(params: Tree, parts: Iterable[str], deltas: Tree, precision: jax.lax.Precision | None = None) -> Tree:
    """The tuned kernels of these `parts` of the model, with their deltas added."""

    def layers(part: str) -> Tree:
        old, new = params[part]["layers"], deltas[part]["layers"]
        return {name: {"kernel": old[name]["kernel"] + new[name]["kernel"].fold(precision)} for name in new}

    return {part: {"layers": layers(part)} for part in parts}
