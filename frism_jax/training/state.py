"""Run state in Orbax, from which an interrupted run goes on."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from conversion.output import check_version

STATE_VERSION = 1

History = list[dict[str, float]]


class RunState:
    """The latest parameters, optimiser state and metrics of one run. Its step fixes the data position."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, arrays: Any, history: History) -> None:
        notes = {"format_version": STATE_VERSION, "history": history}
        leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(arrays))}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(leaves), notes=ocp.args.JsonSave(notes))
        self._manager.save(len(history), args=items)

    def restore(self, like: Any) -> tuple[Any, History]:
        """The saved arrays on the shardings of `like`; or `like` and no history, if nothing was saved."""
        step = self._manager.latest_step()
        if step is None:
            return like, []
        notes = self._manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        check_version(self._folder, notes.get("format_version"), STATE_VERSION)
        leaves, structure = jax.tree.flatten(like)
        wanted = {str(index): ocp.utils.to_shape_dtype_struct(leaf) for index, leaf in enumerate(leaves)}
        saved = self._manager.restore(step, args=ocp.args.Composite(arrays=ocp.args.StandardRestore(wanted)))["arrays"]
        return jax.tree.unflatten(structure, [saved[key] for key in wanted]), notes["history"]

    def close(self) -> None:
        self._manager.close()
