"""An output folder that appears whole or not at all, and replaces nothing but an earlier output."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from conversion import disk_space, hosts, integrity, overwriting, partial, private, shard_cache, storage
from conversion.errors import InputError, list_first
from conversion.files import write_json
from conversion.model_files import mark_if_incomplete_in_transformers
from conversion.record import RECORD_FILE, REPORT_FILE, read_record, write_record

LOGS = "logs"
"""The folder, in `Output.work`, of a running job's metrics."""
LOG_FOLDER = "frism/logs"
"""Where they stand in the finished private folder."""
_WHOLE, _DISCARDED, _PRIVATE, _LOCK = "whole", "discarded", "private", "lock"
_AN_INPUT = "an input"


class Output:
    """Checks a destination when built, and touches it only in `writing`. `together` is for a job of several hosts.

    Attributes:
        path: The destination.
        partial: Where the output is built.
        work: Run state. It outlives an interruption or a refusal, and is removed on success.
        private: The destination of what must not be uploaded with a model.
        private_partial: Where that is built. A job that writes nothing there gets no private folder.
    """

    def __init__(
        self, path: str | os.PathLike[str], inputs: Iterable[Path] = (), overwrite: bool = False, together: bool = False
    ) -> None:
        if not together:
            hosts.require_one("This job")
        self._is_remote = storage.is_remote(path)
        self.path = storage.as_path(path).resolve()
        if self._is_remote and not self.path.name:
            raise InputError(f"{self.path} is a whole bucket. Name a folder in it.")
        self._is_fixed = not self._is_remote and storage.cannot_be_renamed(self.path)
        self.partial = self.path / partial.INSIDE if self._is_fixed else partial.partial_folder(self.path)
        self.work = self.partial / partial.WORK
        self.private = private.private_folder(self.path)
        self.private_partial = self.work / _PRIVATE
        self._redactor = private.Redactor()
        self._overwrite = overwrite
        self.protect([Path.cwd()], "the working directory")
        self.protect(inputs)
        self._check_free()
        if not self._is_remote:
            ancestor = next(parent for parent in self.partial.parents if parent.exists())
            if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
                raise InputError(
                    f"Cannot create {self.path}: {ancestor} is not a writable folder. Choose another output."
                )
        if self.partial.exists() and not self.work.is_dir() and not _is_empty(self.partial):
            raise InputError(f"{self.partial} is in the way and is not an interrupted run. Move it.")
        if self.private.exists() and not private.run_of(self.private) and not _is_empty(self.private):
            raise InputError(f"{self.private} is in the way, and frism did not write it. Move it.")

    def protect(self, paths: Iterable[Path], what: str = _AN_INPUT) -> None:
        """Refuses a destination that is, or holds, one of `paths` or the target of a link inside one of them."""
        replaced = self.path, self.partial, self.private
        follow_links = what == _AN_INPUT and not self._is_remote and self.path.exists()
        for path in paths:
            if storage.is_remote(path) != self._is_remote:
                continue
            path = path if self._is_remote else path.expanduser()
            spellings = [path.absolute(), path.resolve()]
            if follow_links:
                spellings += [link.resolve() for link in path.rglob("*") if link.is_symlink()]
            if any(spelling.is_relative_to(folder) for spelling in spellings for folder in replaced):
                raise InputError(f"Writing {self.path} would replace {what} ({path}). Choose another output.")

    def _check_free(self, read_weights: bool = False) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} exists and is a file. Choose another output.")
        if not overwriting.file_names(self.path):
            return
        if foreign := overwriting.foreign_files(self.path, read_weights):
            raise InputError(
                f"{self.path} exists already, and holds files that frism did not write or that were changed since: "
                f"{list_first(foreign)}. Even --overwrite leaves those alone. Choose another output, or move them."
            )
        if not self._overwrite and not partial.interrupted_publication(self.path):
            raise InputError(f"{self.path} exists already. Choose another output, or pass --overwrite to replace it.")

    @property
    def locations(self) -> dict[str, str]:
        """The fields of a result that say where a model, its private folder and its full report are."""
        return {"out": str(self.path), "private": str(self.private), "report": str(self.private / REPORT_FILE)}

    def redact(self, value: Any) -> Any:
        """Returns the copy of a recipe or a result that may stand in a model's folder."""
        return self._redactor.redact(value)

    def write_records(self, command: str, **contents: Any) -> None:
        """Writes the whole record to the private folder, and its redacted copy to the model's."""
        run = uuid.uuid4().hex
        write_record(self.partial, command, run=run, **self.redact(contents))
        write_record(self.private_partial, command, run=run, paths=self._redactor.paths, **contents)

    @contextlib.contextmanager
    def writing(self, size: int = 0, largest_file: int = 0) -> Iterator[Path]:
        """Yields `partial`, emptied of all but run state. On success it is read back, and becomes `path`.

        `size` is the least that will be written, in bytes. `largest_file` matters only if it is larger than a shard.
        """
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: stack.enter_context(self._claimed()))
            hosts.check_shared(self.work, "Give an --out that all hosts share, such as gs://BUCKET/NAME.")
            self.check_disk_space(size, largest_file)
            yield self.partial
            hosts.gather(None)
            hosts.from_leader(lambda: mark_if_incomplete_in_transformers(self.partial))
            for folder in (self.partial, self.private_partial):
                _add_checksums(folder)
            hosts.from_leader(self._publish)

    def check_disk_space(self, size: int, largest_file: int = 0) -> None:
        """While `writing`. Shards that an interrupted run has left are kept or removed, so they count as free."""

        def check() -> None:
            caches = [] if self._is_remote else self.work.rglob(f"{shard_cache.PREFIX}*")
            held = sum(path.stat().st_size for folder in caches for path in storage.files_under(folder))
            fix = "Make room, or choose another output."
            disk_space.check_disk(
                self.path, size - held, "The output", fix, staged=max(shard_cache.SHARD_BYTES, largest_file)
            )

        hosts.run_on_all(check)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        with self._locked():
            try:
                # In a bucket, reading the weights would download them all.
                self._check_free(read_weights=not self._is_remote)
                for stale in list(self.partial.iterdir()):
                    if stale.name != partial.WORK:
                        storage.remove(stale)
                storage.remove(self.work / _WHOLE)
                storage.remove(self.private_partial)
                (self.private_partial / RECORD_FILE).parent.mkdir(parents=True, exist_ok=True)
                yield
            except BaseException:
                left = {path.relative_to(self.work).parts for path in storage.files_under(self.work)}
                if self.work.exists() and all(parts[0] in (_LOCK, _PRIVATE) or LOGS in parts[:2] for parts in left):
                    storage.remove(self.partial)
                raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.work.mkdir(parents=True, exist_ok=True)
        if self._is_remote:  # A bucket has no locks. The file only makes the folder exist.
            (self.work / _LOCK).write_bytes(b"")
            yield
            return
        lock = filelock.FileLock(self.work / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing {self.path}. Wait for it, or choose another output.") from error
        try:
            yield
        finally:
            lock.release()

    def _publish(self) -> None:
        """The private folder comes first, so that a model that has appeared always has it."""
        self._check_free()
        replaced_run = private.run_of(self.path)
        set_aside = self._publish_private()
        if self._is_remote or self._is_fixed:
            self._publish_file_by_file()
        else:
            self._publish_by_renaming()
        earlier = set_aside or self.private
        if not replaced_run or private.run_of(earlier) != replaced_run or overwriting.foreign_files(earlier):
            return
        copies = [] if self._is_remote else [path for path in self.path.parent.iterdir() if path != earlier]
        if all(private.run_of(path) != replaced_run for path in copies):  # A backup of the model still needs it.
            storage.remove(earlier)

    def _publish_private(self) -> Path | None:
        """An earlier private folder may belong to a model that was moved, so it is set aside. Returns where."""
        if not (self.private_partial / RECORD_FILE).exists():
            return None
        set_aside = None
        if overwriting.file_names(self.private):
            set_aside = self.private.parent / f"{self.private.name}-{uuid.uuid4().hex[:8]}"
            storage.move_folder(self.private, set_aside)
        storage.remove(self.private)
        storage.move_folder(self.private_partial, self.private)
        return set_aside

    def _publish_by_renaming(self) -> None:
        """Whatever is to go is first renamed, so that a kill leaves nothing half deleted where it would be read."""
        whole, discarded = self.work / _WHOLE, self.work / _DISCARDED
        whole.mkdir()
        for path in set(self.partial.iterdir()) - {self.work}:
            path.rename(whole / path.name)
        storage.flush(whole)
        discarded.mkdir(exist_ok=True)
        if self.path.exists():
            self.path.rename(discarded / uuid.uuid4().hex)
        whole.rename(self.path)
        self._discard_partial()

    def _publish_file_by_file(self) -> None:
        """The old record goes first and the new one comes last, so a folder that has a record is whole."""
        old = overwriting.file_names(self.path)
        new = [name for name in overwriting.file_names(self.partial) if not name.startswith(partial.WORK)]
        write_json(self.work / partial.PUBLISHING, old + new)
        if not self._is_remote:
            storage.flush(self.partial)
        for name in sorted(old, key=lambda name: name != RECORD_FILE):
            storage.remove(self.path / name)
        storage.remove_empty_folders(self.path, {name.partition("/")[0] for name in old})
        for name in sorted(new, key=lambda name: (name == RECORD_FILE, name == "config.json")):
            storage.move_file(self.partial / name, self.path / name)
        self._discard_partial()

    def _discard_partial(self) -> None:
        if self._is_remote:
            storage.remove(self.partial)
            return
        discarded = self.work / _DISCARDED
        discarded.mkdir(exist_ok=True)
        for path in set(self.work.iterdir()) - {discarded, self.work / _LOCK}:
            path.rename(discarded / uuid.uuid4().hex)
        shutil.rmtree(self.partial, ignore_errors=True)


def _add_checksums(folder: Path) -> None:
    """Reads every file of a finished folder back, and adds its length and checksum to the record."""
    listing = integrity.describe(folder)
    if hosts.is_leader() and (folder / RECORD_FILE).exists():
        write_json(folder / RECORD_FILE, read_record(folder) | listing)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not overwriting.file_names(path)
