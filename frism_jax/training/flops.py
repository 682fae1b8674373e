"""Counts the floating-point operations of a traced program.

XLA's cost analysis is of no use here, because it counts the body of a loop only once.
"""

import math
from typing import Any

from jax.extend import core

_FLOPS_PER_MULTIPLY_ADD = 2
_ATTENTION_FORWARD_PRODUCTS = 2
_ATTENTION_BACKWARD_PRODUCTS = 5


def count_flops(jaxpr: Any) -> int:
    """Returns the FLOPs of the matrix products in `jaxpr`, summed over all devices and including rematerialisation."""
    return sum(_equation_flops(equation) for equation in jaxpr.eqns)


def _equation_flops(equation: Any) -> int:
    primitive = equation.primitive.name
    if primitive == "dot_general":
        return _matmul_flops(equation)
    if primitive.startswith("dot_product_attention"):
        return _cudnn_attention_flops(equation)
    nested_flops = [count_flops(jaxpr) for jaxpr in core.jaxprs_in_params(equation.params)]
    if primitive == "scan":
        return equation.params["length"] * sum(nested_flops)
    if primitive == "shard_map":
        return equation.params["mesh"].size * sum(nested_flops)
    if primitive == "pallas_call":
        return math.prod(equation.params["grid_mapping"].grid) * sum(nested_flops)
    if primitive == "cond":
        return max(nested_flops)
    return sum(nested_flops)


def _matmul_flops(equation: Any) -> int:
    (contracted_axes, _), _ = equation.params["dimension_numbers"]
    left_shape = equation.invars[0].aval.shape
    contracted_size = math.prod(left_shape[axis] for axis in contracted_axes)
    return _FLOPS_PER_MULTIPLY_ADD * equation.outvars[0].aval.size * contracted_size


def _cudnn_attention_flops(equation: Any) -> int:
    query, key = (operand.aval for operand in equation.invars[:2])
    is_backward = "bwd" in equation.primitive.name
    products = _ATTENTION_BACKWARD_PRODUCTS if is_backward else _ATTENTION_FORWARD_PRODUCTS
    key_length = key.shape[1]
    return _FLOPS_PER_MULTIPLY_ADD * products * query.size * key_length
