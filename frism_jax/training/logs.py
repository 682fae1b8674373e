"""Writes each training step's metrics, as JSON Lines and for TensorBoard, and runs the profiler."""

import contextlib
import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import jax

from conversion import hosts, storage

METRICS_FILE = "metrics.jsonl"
_PROFILED_STEPS = 3
_FLUSH_SECONDS = 10


class Logs:
    """The logs of one run. Only the first host writes them, and without a folder nothing is written.

    A resumed run keeps the entries of its `completed_steps`, and drops any that were logged after its checkpoint.
    """

    def __init__(self, folder: Path | None, completed_steps: int, profile: bool = False) -> None:
        self._folder = folder if hosts.is_leader() else None
        self._resources = contextlib.ExitStack()
        self._profiler = contextlib.ExitStack()
        self._last_flush = 0.0
        first_profiled = completed_steps + 2  # The first step to run compiles, so it is not traced.
        self._profiled_steps = range(first_profiled, first_profiled + _PROFILED_STEPS) if profile else range(0)
        if self._folder:
            self._open(self._folder, completed_steps)

    def _open(self, folder: Path, completed_steps: int) -> None:
        """Opens both logs, and refills them with the completed steps. A bucket's logs are written locally first."""
        # SummaryWriter writes from a thread. When a full disk ends that thread, its callers wait for ever.
        from tensorboardX.event_file_writer import EventsWriter

        is_remote = storage.is_remote(folder)
        self._local_folder = folder
        if is_remote:
            self._local_folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="frism-")))
        earlier_lines = _whole_lines(folder / METRICS_FILE, completed_steps)
        for path in storage.files_under(folder):
            if path.name != METRICS_FILE:  # That file is truncated, not rewritten, so a kill here loses no step.
                storage.remove(path)
        self._local_folder.mkdir(parents=True, exist_ok=True)

        metrics_path = self._local_folder / METRICS_FILE
        self._metrics_file = self._resources.enter_context(metrics_path.open("a", buffering=1, newline=""))
        if is_remote:
            self._metrics_file.writelines(earlier_lines)
        else:
            self._metrics_file.truncate(sum(map(len, earlier_lines)))

        events = EventsWriter(str(self._local_folder / "events"))
        self._tensorboard = self._resources.enter_context(contextlib.closing(events))
        for line in earlier_lines:
            metrics = json.loads(line)
            self._write_to_tensorboard(metrics.pop("step"), metrics)

    def _write_to_tensorboard(self, step: int, metrics: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._tensorboard.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs a finished step, counted from 1, and starts or stops the profiler for the next one."""
        if not self._folder:
            return
        self._metrics_file.write(json.dumps({"step": step, **metrics}) + "\n")
        self._write_to_tensorboard(step, metrics)
        if time.monotonic() - self._last_flush >= _FLUSH_SECONDS:  # A flush waits for the disk.
            self._tensorboard.flush()
            self._last_flush = time.monotonic()
        next_step = step + 1
        if next_step not in self._profiled_steps:
            self._profiler.close()
        elif next_step == self._profiled_steps.start:
            self._profiler.enter_context(jax.profiler.trace(self._local_folder))

    def upload(self) -> None:
        """Copies the logs to their bucket, if they have one. An object in a bucket cannot be appended to."""
        if self._folder and storage.is_remote(self._folder):
            self._tensorboard.flush()
            storage.copy_folder(self._local_folder, self._folder)

    def close(self) -> None:
        """Stops the profiler, uploads the logs a last time and closes the files."""
        with self._resources:
            self._profiler.close()
            self.upload()


def _whole_lines(path: Path, count: int) -> list[str]:
    """Returns a file's first `count` lines, without one that a kill cut short."""
    if not path.exists():
        return []
    lines = path.read_text().splitlines(keepends=True)[:count]
    return [line for line in lines if line.endswith("\n")]
