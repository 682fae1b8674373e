"""Run state in Orbax, from which an interrupted run goes on, on any number of devices.

The first host alone saves and restores, so a save waits for no other host and none can leave it half done.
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
from conversion.stacks import place
from frism_jax.parallel.sharding import to_host

STATE_VERSION = 1
_ARCHIVE = "state.zip"
"""In a bucket the checkpoint is one object, which an upload replaces whole."""

History = list[dict[str, float]]


class RunState:
    """The latest parameters, optimiser state and metrics of one run. Its step fixes the data position."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._closing = folder, contextlib.ExitStack()
        self._saving: Future[None] | None = None
        self.seconds = 0.0
        """How long the last finished save took."""
        if not hosts.is_leader():
            return
        self._local = folder.resolve()
        if storage.is_remote(folder):
            self._local = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="frism-"))) / "state"
            if (folder / _ARCHIVE).exists():
                storage.copy_file(folder / _ARCHIVE, self._local.with_suffix(".zip"))
                shutil.unpack_archive(self._local.with_suffix(".zip"), self._local)
        self._local.mkdir(parents=True, exist_ok=True)
        alone = ocp.options.MultiprocessingOptions(active_processes={0} if hosts.count() > 1 else None)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            enable_async_checkpointing=False,  # The whole save runs on our thread, with the upload after it.
            cleanup_tmp_directories=True,
            multiprocessing_options=alone,
        )
        handlers = {
            "arrays": ocp.StandardCheckpointHandler(multiprocessing_options=alone),
            "notes": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        }
        manager = ocp.CheckpointManager(self._local, options=options, item_handlers=handlers)
        self._manager = self._closing.enter_context(manager)
        self._thread = self._closing.enter_context(ThreadPoolExecutor(1))

    def save(self, arrays: Any, history: History) -> None:
        """Returns once the arrays are copied to the host. They are written while training goes on."""
        self.wait()
        leaves = {str(index): np.array(to_host(leaf)) for index, leaf in enumerate(jax.tree.leaves(arrays))}
        if hosts.is_leader():
            self._saving = self._thread.submit(self._write, leaves, list(history))

    def _write(self, leaves: dict[str, np.ndarray], history: History) -> None:
        began, notes = time.monotonic(), {"format_version": STATE_VERSION, "history": history}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(leaves), notes=ocp.args.JsonSave(notes))
        self._manager.save(len(history), args=items, force=True)
        if storage.is_remote(self._folder):
            storage.copy_file(Path(shutil.make_archive(str(self._local), "zip", self._local)), self._folder / _ARCHIVE)
        self.seconds = time.monotonic() - began

    def wait(self) -> None:
        """Until the last save is stored. An error in it is raised here."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def restore(self, like: Any) -> tuple[Any, History]:
        """The saved arrays on the shardings of `like`; or `like` and no history, if nothing was saved."""
        if not (history := hosts.from_leader(self._history)):
            return like, []
        leaves, structure = jax.tree.flatten(like)
        saved = {str(index): np.zeros(leaf.shape, leaf.dtype) for index, leaf in enumerate(leaves)}
        if hosts.is_leader():
            wanted = ocp.args.Composite(arrays=ocp.args.StandardRestore(saved))
            saved = dict(self._manager.restore(len(history), args=wanted)["arrays"])
        saved = broadcast_one_to_all(saved)
        placed = [place(saved[str(index)], leaf.sharding) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, placed), history

    def _history(self) -> History:
        if (step := self._manager.latest_step()) is None:
            return []
        notes = self._manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        check_version(self._folder, notes.get("format_version"), STATE_VERSION)
        return notes["history"]

    def close(self) -> None:
        with self._closing:
            self.wait()
