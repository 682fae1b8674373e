"""The compiled training step. `frism plan` compiles this same function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from frism_jax.parallel.mesh import AnyMesh
from frism_jax.parallel.sharding import shardings

Metrics = dict[str, Float[Array, ""]]
Objective = Callable[[Any, Any, Any], tuple[Float[Array, ""], Metrics]]
"""From (trained parameters, frozen arrays, batch) to the loss and what to log."""
Split = Callable[[Any], Any]
"""From a batch to its parts, stacked on a new first axis. Their losses and gradients are averaged."""
State = tuple[Any, optax.OptState]


class Trainer(NamedTuple):
    start: Any
    """From the first parameters to the state."""
    step: Any
    """From the state, the frozen arrays and a batch to the next state and the metrics."""


def make_trainer(
    objective: Objective,
    params: Any,
    optimizer: optax.GradientTransformation,
    mesh: AnyMesh,
    split: Split | None = None,
) -> Trainer:
    """The frozen arrays are an argument of the step, so they are neither copied into it nor differentiated."""

    def start(params: Any) -> State:
        return params, optimizer.init(params)

    placement = shardings(jax.eval_shape(start, params), mesh)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(placement, None))
    def step(state: State, frozen: Any, batch: Any) -> tuple[State, Metrics]:
        params, moments = state
        measure = functools.partial(jax.value_and_grad(objective, has_aux=True), params, frozen)
        (loss, metrics), gradients = _mean_over(measure, split(batch)) if split else measure(batch)
        updates, moments = optimizer.update(gradients, moments, params)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients), **metrics}
        return (optax.apply_updates(params, updates), moments), metrics

    return Trainer(jax.jit(start, out_shardings=placement), step)


def _mean_over(function: Callable[[Any], Any], parts: Any) -> Any:
    count = len(jax.tree.leaves(parts)[0])
    like = jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts))

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda so_far, new: so_far + new / count, total, function(part)), None

    return jax.lax.scan(add, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like), parts)[0]
