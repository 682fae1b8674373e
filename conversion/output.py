"""An output folder that appears whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from conversion import hosts, room, shelf, storage
from conversion.errors import InputError
from conversion.files import write_json
from conversion.record import RECORD_FILE, read_record

REPORT_FILE = "report.html"
LOGS = "logs"
"""The folder, in `Output.work`, of a running job's metrics."""
LOG_FOLDER = "frism/logs"
"""Where they stand in the finished output."""
_WORK = ".frism-work"
_PUBLISHING = "publishing"
_WHOLE, _DISCARDED = "whole", "discarded"


class Output:
    """Checks a destination when built, and touches it only in `writing`. `together` is for a job of several hosts."""

    def __init__(
        self, path: str | os.PathLike[str], inputs: Iterable[Path] = (), overwrite: bool = False, together: bool = False
    ) -> None:
        if not together:
            hosts.require_one("This job")
        self._is_remote = storage.is_remote(path)
        self.path = storage.as_path(path).resolve()
        if self._is_remote and not self.path.name:
            raise InputError(f"{self.path} is a whole bucket. Name a folder in it.")
        self.partial = _partial(self.path)
        self.work = self.partial / _WORK
        """Run state. It outlives an interruption and is removed on success."""
        self._overwrite = overwrite
        self.protect([Path.cwd()], "the working directory")
        self.protect(inputs)
        self._check_free()
        if not self._is_remote:
            ancestor = next(parent for parent in self.path.parents if parent.exists())
            if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
                raise InputError(
                    f"Cannot create {self.path}: {ancestor} is not a writable folder. Choose another output."
                )
        if self.partial.exists() and not self.work.is_dir() and not _is_empty(self.partial):
            raise InputError(f"{self.partial} is in the way and is not an interrupted run. Move it.")

    def protect(self, paths: Iterable[Path], what: str = "an input") -> None:
        """Refuses a destination that is, or holds, one of `paths`."""
        for path in paths:
            for spelling in (path.absolute(), path.resolve()) if storage.is_remote(path) == self._is_remote else ():
                if spelling.is_relative_to(self.path) or spelling.is_relative_to(self.partial):
                    raise InputError(f"Writing {self.path} would replace {what} ({path}). Choose another output.")

    def _check_free(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} exists and is a file. Choose another output.")
        if self.path.exists() and not (self._overwrite or _is_empty(self.path) or is_half_published(self.path)):
            whose = "" if (self.path / RECORD_FILE).exists() else ", and frism did not write it"
            raise InputError(
                f"{self.path} exists already{whose}. Choose another output; --overwrite deletes everything in it."
            )

    @contextlib.contextmanager
    def writing(self, size: int = 0) -> Iterator[Path]:
        """Yields `DIR.partial`, emptied of all but run state. On success it is read back, and becomes `DIR`.

        `size` is the least that will be written, in bytes.
        """
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: stack.enter_context(self._claimed()))
            hosts.check_shared(self.work, "Give an --out that all hosts share, such as gs://BUCKET/NAME.")
            self.check_room(size)
            yield self.partial
            hosts.gather(None)
            self._seal()
            hosts.from_leader(self._publish)

    def check_room(self, size: int) -> None:
        """While `writing`. Shards that an interrupted run has left are kept or removed, so they count as free."""

        def check() -> None:
            shelves = [] if self._is_remote else self.work.rglob(f"{shelf.PREFIX}*")
            held = sum(path.stat().st_size for own in shelves for path in storage.files_under(own))
            fix = "Make room, or choose another output."
            room.check_disk(self.path, size - held, "The output", fix, staged=shelf.SHARD_BYTES)

        hosts.in_step(check)

    def _seal(self) -> None:
        from conversion.integrity import describe  # It reads checkpoints, which are found through this module.

        files, path = describe(self.partial), self.partial / RECORD_FILE
        if hosts.is_leader() and path.exists():
            write_json(path, read_record(self.partial) | {"files": files})

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        with self._locked():
            try:
                self._check_free()
                for stale in list(self.partial.iterdir()):
                    if stale.name != _WORK:
                        storage.remove(stale)
                storage.remove(self.work / _WHOLE)
                yield
            except BaseException:
                left = {path.relative_to(self.work).parts for path in storage.files_under(self.work)}
                if self.work.exists() and all(parts == ("lock",) or LOGS in parts[:2] for parts in left):
                    storage.remove(self.partial)
                raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.work.mkdir(parents=True, exist_ok=True)
        if self._is_remote:  # A bucket has no locks. The file only makes the folder exist.
            (self.work / "lock").write_bytes(b"")
            yield
            return
        lock = filelock.FileLock(self.work / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing {self.path}. Wait for it, or choose another output.") from error
        try:
            yield
        finally:
            lock.release()

    def _publish(self) -> None:
        self._check_free()
        if self._is_remote:
            return self._publish_by_copy()
        # Whatever is to go is first renamed, so that a kill leaves nothing half deleted where it would be read.
        whole, discarded = self.work / _WHOLE, self.work / _DISCARDED
        whole.mkdir()
        for path in set(self.partial.iterdir()) - {self.work}:
            path.rename(whole / path.name)
        storage.flush(whole)
        discarded.mkdir(exist_ok=True)
        if self.path.exists():
            self.path.rename(discarded / uuid.uuid4().hex)
        whole.rename(self.path)
        for path in set(self.work.iterdir()) - {discarded, self.work / "lock"}:
            path.rename(discarded / uuid.uuid4().hex)
        shutil.rmtree(self.partial, ignore_errors=True)

    def _publish_by_copy(self) -> None:
        """The record goes first and comes last, so a folder that has one is whole."""
        (self.work / _PUBLISHING).write_bytes(b"")
        storage.remove(self.path / RECORD_FILE)
        storage.remove(self.path)
        names = [str(path.relative_to(self.partial)) for path in storage.files_under(self.partial)]
        made = [name for name in names if not name.startswith(_WORK)]
        for name in sorted(made, key=lambda name: (name == RECORD_FILE, name == "config.json")):
            storage.copy_file(self.partial / name, self.path / name)
        for name in [*made, _WORK]:
            storage.remove(self.partial / name)


def _partial(path: Path) -> Path:
    return path.parent / f"{path.name}.partial"


def is_half_published(path: Path) -> bool:
    """Whether a run was stopped while it copied its files to this folder of a bucket."""
    return bool(path.name) and (_partial(path) / _WORK / _PUBLISHING).exists() and not (path / RECORD_FILE).exists()


def is_unfinished(path: Path) -> bool:
    return is_half_published(path) or (path.name.endswith(".partial") and (path / _WORK).exists())


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
