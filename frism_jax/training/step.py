"""The jitted training step. `frism plan` compiles this same function to measure its memory."""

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
"""A function from the trainable parameters, the frozen arrays and a batch to the loss and the metrics to log."""
SplitBatch = Callable[[Any], Any]
"""A function from a batch to its microbatches, stacked on a new first axis. Their losses and gradients are averaged."""
TrainState = tuple[Any, optax.OptState]
"""The trainable parameters and the optimiser's state."""


class Trainer(NamedTuple):
    """The two jitted functions of a training run.

    Attributes:
        start: `start(params)` returns the first `TrainState`.
        step: `step(state, frozen, batch)` returns the next state and the metrics. It donates `state`.
    """

    start: Any
    step: Any


def make_trainer(
    objective: Objective,
    params: Any,
    optimizer: optax.GradientTransformation,
    mesh: AnyMesh,
    split: SplitBatch | None = None,
) -> Trainer:
    """Returns the functions that minimise `objective`, with the state sharded over `mesh`.

    Only the shapes of `params` are used. The frozen arrays are an argument of the step, so they are neither compiled
    into it as constants nor differentiated. With `split`, gradients are accumulated over microbatches.
    """

    def start(params: Any) -> TrainState:
        return params, optimizer.init(params)

    update = optax.with_extra_args_support(optimizer).update
    state_shardings = shardings(jax.eval_shape(start, params), mesh)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(state_shardings, None))
    def step(state: TrainState, frozen: Any, batch: Any) -> tuple[TrainState, Metrics]:
        params, optimizer_state = state
        loss_and_gradients = functools.partial(jax.value_and_grad(objective, has_aux=True), params, frozen)
        if split is None:
            (loss, metrics), gradients = loss_and_gradients(batch)
        else:
            (loss, metrics), gradients = _mean_over_microbatches(loss_and_gradients, split(batch))
        # Some transformations, such as `reduce_on_plateau`, need the loss. The others ignore it.
        updates, optimizer_state = update(gradients, optimizer_state, params, value=loss)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients), **metrics}
        return (optax.apply_updates(params, updates), optimizer_state), metrics

    return Trainer(jax.jit(start, out_shardings=state_shardings), step)


def _mean_over_microbatches(function: Callable[[Any], Any], microbatches: Any) -> Any:
    """Averages the outputs of `function` in a scan, so that one microbatch's activations are held at a time."""
    count = len(jax.tree.leaves(microbatches)[0])
    output_shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], microbatches))

    def accumulate(mean: Any, microbatch: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda so_far, new: so_far + new / count, mean, function(microbatch)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), output_shapes)
    mean, _ = jax.lax.scan(accumulate, zeros, microbatches)
    return mean
