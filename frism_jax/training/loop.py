"""The one training loop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from conversion import hosts
from conversion.errors import InputError, Terminated
from frism_jax import progress
from frism_jax.parallel.chips import peak_flops
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import Batch
from frism_jax.training.flops import count_flops
from frism_jax.training.logs import Logs
from frism_jax.training.state import History, RunState
from frism_jax.training.step import Objective, Split, make_trainer

SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 30
"""A large state is saved less often, so that saving goes on for at most a thirtieth of the time."""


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
    split: Split | None = None,
    log_folder: Path | None = None,
    profile: bool = False,
    on_step: Callable[[int, dict[str, float]], None] | None = None,
) -> tuple[Any, History]:
    """Returns the trained `params` and each step's metrics, going on from what `state_folder` holds.

    The caller must give each different run its own `state_folder`. `batch_at` runs a step ahead, on another thread.
    `on_step` is called after each step with the step's number, counted from 1, and a copy of its metrics.

    Raises:
        Terminated: A host got SIGTERM. The state is saved first.
    """
    trainer, speed = make_trainer(objective, params, optimizer, mesh, split), _Speed(mesh)
    with contextlib.ExitStack() as stack:
        terminated = stack.enter_context(_sigterm_noted())
        store = stack.enter_context(contextlib.closing(RunState(state_folder)))
        state, history = store.restore(trainer.start(params))
        if history:
            progress.log.info("Resuming after step %d of %d.", len(history), steps)
        logs = stack.enter_context(contextlib.closing(Logs(log_folder, len(history), profile)))
        left, saved = range(len(history), steps), time.monotonic()
        batches = stack.enter_context(contextlib.closing(_ahead(batch_at, left)))
        for index in progress.track(left, label):
            began, batch = time.monotonic(), next(batches)
            flops = speed.flops(trainer.step, state, frozen, batch)
            state, metrics = trainer.step(state, frozen, batch)
            history.append({name: float(value) for name, value in to_host(metrics).items()})
            if not all(map(math.isfinite, history[-1].values())):
                raise InputError(
                    f"The loss or its gradient is not finite at step {index + 1}. Lower learning_rate or any scale."
                )
            now = time.monotonic()
            logs.write(index + 1, history[-1] | speed.rates(batch, flops, now - began))
            if on_step is not None:
                on_step(index + 1, dict(history[-1]))
            is_due = now - saved >= max(SAVE_SECONDS, _WORK_PER_SAVE * store.seconds)
            dues, stops = zip(*hosts.gather([is_due, terminated.is_set()]), strict=True)
            if dues[0] or any(stops) or index + 1 == steps:
                store.save(state, history)
                logs.upload()
                saved = time.monotonic()
            if any(stops):
                hosts.run_on_all(store.wait)
                raise Terminated(f"Stopped by SIGTERM, with step {index + 1} of {steps} saved.")
    if any(hosts.gather(terminated.is_set())):
        raise Terminated("Stopped by SIGTERM, with the finished training saved.")
    return state[0], history


@contextlib.contextmanager
def _sigterm_noted() -> Iterator[threading.Event]:
    """Python lets only the main thread handle signals. Elsewhere SIGTERM keeps its meaning."""
    noted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield noted
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: noted.set())
    try:
        yield noted
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)


def _ahead(batch_at: Callable[[int], Any], steps: range) -> Any:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(batch_at, steps[0])
        for step in steps:
            batch = coming.result()
            if step + 1 in steps:
                coming = reader.submit(batch_at, step + 1)
            yield batch


class _Speed:
    def __init__(self, mesh: Mesh) -> None:
        peak = peak_flops(mesh.devices.flat[0].device_kind)
        self._peak, self._counted = peak and peak * mesh.size, dict[tuple[Any, ...], int]()

    def flops(self, step: Any, state: Any, frozen: Any, batch: Any) -> int:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        if shapes not in self._counted:
            self._counted[shapes] = count_flops(step.trace(state, frozen, batch).jaxpr)
        return self._counted[shapes]

    def rates(self, batch: Any, flops: int, seconds: float) -> dict[str, float]:
        """Padding does not count as tokens. The utilisation is left out where the device's peak is not known."""
        rates = {"seconds": seconds, "flops_per_second": flops / seconds}
        if isinstance(batch, Batch):
            rates["tokens_per_second"] = int(to_host(batch.inputs.visible).sum()) / seconds
        return rates | ({"utilisation": flops / seconds / self._peak} if self._peak else {})
