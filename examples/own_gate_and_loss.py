"""FRISM with a gate function and a loss of one's own, on the real trainer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import frism_jax


def init(values: Float[Array, "layers rank"]) -> dict[str, Float[Array, "layers 1"]]:
    """Two parameters a matrix, in place of one a direction."""
    return {"slope": jnp.zeros_like(values[:, :1]), "bias": jnp.zeros_like(values[:, :1])}


def apply(params: dict[str, Array], values: Float[Array, "layers rank"]) -> Float[Array, "layers rank"]:
    """A soft threshold on the singular value."""
    relative = jnp.log((values + 1e-12) / (values[:, :1] + 1e-12))
    return jax.nn.sigmoid(params["slope"] * relative + params["bias"])


def loss(terms: frism_jax.Terms) -> Float[Array, ""]:
    """Also guards the batch's worst token."""
    worst = jnp.max(terms.token_kl, where=terms.batch.distilled, initial=0.0)
    return terms.kl + 0.02 * worst - 0.1 * terms.energy


if __name__ == "__main__":
    result = frism_jax.merge("smolvlm-256m", out="merged-own", gate=frism_jax.Gate(apply, init), loss=loss)
    print(result["held_out_kl"], result["energy"])
