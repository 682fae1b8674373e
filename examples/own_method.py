"""A new merge method: python examples/own_method.py VLM DONOR BASE OUT"""

import sys

import jax.numpy as jnp
from jaxtyping import Array, Float

import frism_jax


def agreeing(tensor: frism_jax.Tensor) -> Float[Array, "*shape"]:
    """Keeps only the entries that the VLM has already moved the same way."""
    (delta,) = tensor.deltas
    return jnp.where(delta * tensor.vlm_delta > 0, delta, 0)


if __name__ == "__main__":
    vlm, donor, base, out = sys.argv[1:]
    result = frism_jax.merge(vlm=vlm, donor=donor, base=base, method=agreeing, scale=0.3, out=out)
    print(f"{result['energy']:.1%} of the delta's energy went in. See {result['report']}")
