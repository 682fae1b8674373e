"""Orbax checkpoints of a training run, from which it can resume on any number of devices.

All hosts gather the arrays, but only the first one writes and reads files. So writing waits for no other host, and the
loss of another host cannot leave a checkpoint half written.
"""

import contextlib
import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental.multihost_utils import broadcast_one_to_all

from conversion import hosts, storage
from conversion.record import check_version
from conversion.stacks import put_on_mesh
from frism_jax.parallel.sharding import to_host

STATE_VERSION = 1
_ARCHIVE = "state.zip"
"""In a bucket the checkpoint is one object, which an upload replaces whole or not at all."""

History = list[dict[str, float]]
"""The metrics of each step so far."""


class RunState:
    """The latest checkpoint of one run: its parameters, optimiser state and metrics.

    The data loader needs no state, because a step's batch depends only on the step's number.

    Attributes:
        save_seconds: How long the last finished save took.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._resources = contextlib.ExitStack()
        self._pending_save: Future[None] | None = None
        self.save_seconds = 0.0
        if not hosts.is_leader():
            return
        self._local_folder = self._download() if storage.is_remote(folder) else folder.resolve()
        self._local_folder.mkdir(parents=True, exist_ok=True)
        self._manager = self._resources.enter_context(_single_host_manager(self._local_folder))
        self._writer_thread = self._resources.enter_context(ThreadPoolExecutor(1))

    def _download(self) -> Path:
        """Returns a temporary folder that holds the bucket's checkpoint, if there is one."""
        local_folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="frism-"))) / "state"
        if (self._folder / _ARCHIVE).exists():
            local_archive = local_folder.with_suffix(".zip")
            storage.copy_file(self._folder / _ARCHIVE, local_archive)
            shutil.unpack_archive(local_archive, local_folder)
        return local_folder

    def save(self, arrays: Any, history: History) -> None:
        """Copies a tree of arrays to the host, and starts to write it in the background. All hosts must call this."""
        self.wait()
        leaves = {str(index): np.array(to_host(leaf)) for index, leaf in enumerate(_storable_leaves(arrays))}
        if hosts.is_leader():
            self._pending_save = self._writer_thread.submit(self._write, leaves, list(history))

    def _write(self, leaves: dict[str, np.ndarray], history: History) -> None:
        start = time.monotonic()
        notes = {"format_version": STATE_VERSION, "history": history}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(leaves), notes=ocp.args.JsonSave(notes))
        self._manager.save(len(history), args=items, force=True)
        if storage.is_remote(self._folder):
            archive = shutil.make_archive(str(self._local_folder), "zip", self._local_folder)
            storage.copy_file(Path(archive), self._folder / _ARCHIVE)
        self.save_seconds = time.monotonic() - start

    def wait(self) -> None:
        """Waits until the last save is stored, and raises any error that it met."""
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save:
            pending_save.result()

    def restore(self, like: Any) -> tuple[Any, History]:
        """Returns the saved arrays, sharded as `like` is, and the history. With no checkpoint, it returns `like`."""
        history = hosts.from_leader(self._read_history)
        if not history:
            return like, []
        templates = _storable_leaves(like)
        saved = {str(index): np.zeros(leaf.shape, leaf.dtype) for index, leaf in enumerate(templates)}
        if hosts.is_leader():
            request = ocp.args.Composite(arrays=ocp.args.StandardRestore(saved))
            saved = dict(self._manager.restore(len(history), args=request)["arrays"])
        saved = broadcast_one_to_all(saved)
        placed = [put_on_mesh(saved[str(index)], leaf.sharding) for index, leaf in enumerate(templates)]
        return _from_storable_leaves(placed, like), history

    def _read_history(self) -> History:
        step = self._manager.latest_step()
        if step is None:
            return []
        notes = self._manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        check_version(self._folder, notes.get("format_version"), STATE_VERSION)
        return notes["history"]

    def close(self) -> None:
        """Waits for the last save, and releases the thread and any temporary folder."""
        with self._resources:
            self.wait()


def _single_host_manager(folder: Path) -> ocp.CheckpointManager:
    """Returns a checkpoint manager that keeps one checkpoint, and never waits for the other hosts."""
    first_host_only = ocp.options.MultiprocessingOptions(active_processes={0} if hosts.count() > 1 else None)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        create=False,
        enable_async_checkpointing=False,  # The whole save runs on our thread, with the upload after it.
        cleanup_tmp_directories=True,
        multiprocessing_options=first_host_only,
    )
    handlers = {
        "arrays": ocp.StandardCheckpointHandler(multiprocessing_options=first_host_only),
        "notes": ocp.JsonCheckpointHandler(multiprocessing_options=first_host_only),
    }
    return ocp.CheckpointManager(folder, options=options, item_handlers=handlers)


def _is_random_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _storable_leaves(tree: Any) -> list[Any]:
    """Returns the tree's leaves, with integers for the random keys that optimisers such as `noisy_sgd` hold."""
    return [jax.random.key_data(leaf) if _is_random_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]


def _from_storable_leaves(leaves: list[jax.Array], like: Any) -> Any:
    """Inverts `_storable_leaves` for a tree with the structure and dtypes of `like`."""

    def restore_dtype(leaf: jax.Array, template: jax.Array) -> jax.Array:
        if _is_random_key(template):
            return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template))
        return leaf

    return jax.tree.map(restore_dtype, jax.tree.unflatten(jax.tree.structure(like), leaves), like)
