"""How far each scale moves the VLM's predictions on a text: python examples/sweep_scales.py VLM DONOR BASE"""

import sys

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import frism_jax

TEXT = "A train leaves at 9 and travels 120 km at 60 km an hour, so it arrives at 11."
SCALES = (0.0, 0.1, 0.3, 1.0)


def sweep(vlm: str, donor: str, base: str) -> Float[Array, " scales"]:
    """Returns KL(VLM || merged) per token. A merged copy of the projections is in memory for each scale."""
    model = frism_jax.load(vlm)
    delta = frism_jax.delta(frism_jax.load(donor).params, frism_jax.load(base).params)
    ids = model.processor.tokenizer(TEXT, return_tensors="np")["input_ids"]
    before = jax.nn.log_softmax(model.logits(ids))

    def drift(scale: Float[Array, ""]) -> Float[Array, ""]:
        merged = model.replace(params=frism_jax.algebra.add(model.params, delta, scale))
        return optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(merged.logits(ids)), before).mean()

    return jax.vmap(drift)(jnp.array(SCALES))


if __name__ == "__main__":
    for scale, kl in zip(SCALES, sweep(*sys.argv[1:]), strict=True):
        print(f"scale {scale}: KL {kl:.4f}")
