"""The one training loop."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.parallel.sharding import shardings
from frism_jax.training.state import History, RunState

SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 30
"""A large state is saved less often, so that saving takes at most a thirtieth of the time."""

Metrics = dict[str, Float[Array, ""]]
Objective = Callable[[Any, Any, Any], tuple[Float[Array, ""], Metrics]]
"""From (trained parameters, frozen arrays, batch) to the loss and what to log."""


def train(
    objective: Objective,
    params: Any,
    frozen: Any,
    batch_at: Callable[[int], Any],
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    mesh: Mesh,
    state_folder: Path,
    label: str = "Training",
) -> tuple[Any, History]:
    """Returns the trained `params` and each step's metrics, going on from what `state_folder` holds.

    `frozen` is an argument of the compiled step, so it is neither copied into the program nor differentiated.
    The caller must give each different run its own `state_folder`.
    """

    def start(params: Any) -> tuple[Any, optax.OptState]:
        return params, optimizer.init(params)

    placement = shardings(jax.eval_shape(start, params), mesh)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(placement, None))
    def step(state: tuple[Any, optax.OptState], frozen: Any, batch: Any) -> tuple[Any, Metrics]:
        params, moments = state
        (loss, metrics), gradients = jax.value_and_grad(objective, has_aux=True)(params, frozen, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        norm = optax.tree.norm(gradients)
        return (optax.apply_updates(params, updates), moments), {
            "loss": loss,
            "gradient_norm": norm,
            **metrics,
        }

    with contextlib.closing(RunState(state_folder)) as store:
        state, history = store.restore(jax.jit(start, out_shardings=placement)(params))
        if history:
            progress.log.info("Resuming after step %d of %d.", len(history), steps)
        next_save = time.monotonic() + SAVE_SECONDS
        for index in progress.track(range(len(history), steps), label):
            state, metrics = step(state, frozen, batch_at(index))
            history.append({name: float(value) for name, value in metrics.items()})
            if not all(map(math.isfinite, history[-1].values())):
                raise InputError(
                    f"The loss or its gradient is not finite at step {index + 1}. Lower scale or learning_rate."
                )
            if (began := time.monotonic()) >= next_save or index + 1 == steps:
                store.save(state, history)
                now = time.monotonic()
                next_save = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - began))
    return state[0], history
