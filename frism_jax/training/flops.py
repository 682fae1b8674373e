"""Counts a program's multiplications from its shapes. XLA's own count takes the body of a loop once."""

import math
from typing import Any

from jax.extend import core


def count_flops(jaxpr: Any) -> int:
    """Two operations for each multiply-add in a product of matrices, over all devices, recomputation included."""
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> int:
    name, settings = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = settings["dimension_numbers"]
        return 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if name.startswith("dot_product_attention"):  # cuDNN: two products forward, and five backward.
        query, key = (operand.aval for operand in equation.invars[:2])
        return (10 if "bwd" in name else 4) * query.size * key.shape[1]
    inner = [count_flops(part) for part in core.jaxprs_in_params(settings)]
    if name == "scan":
        return settings["length"] * sum(inner)
    if name == "shard_map":
        return settings["mesh"].size * sum(inner)
    if name == "pallas_call":
        return math.prod(settings["grid_mapping"].grid) * sum(inner)
    return max(inner) if name == "cond" else sum(inner)
