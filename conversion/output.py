"""An output folder that appears whole or not at all, and replaces nothing but an earlier output.

A job uses it like this:

    output = Output(out, inputs, overwrite)  # Refuses a bad destination before any work is done.
    with output.writing(size) as folder:
        ...  # Write the files and the record into `folder`.
"""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from conversion import disk_space, hosts, integrity, overwriting, partial, private, publishing, shard_cache, storage
from conversion.errors import InputError, list_first
from conversion.files import write_json
from conversion.model_files import mark_if_incomplete_in_transformers
from conversion.record import RECORD_FILE, REPORT_FILE, read_record, write_record

WORK_LOG_FOLDER = "logs"
"""The folder, in `Output.work`, that holds a running job's metrics."""
LOG_FOLDER = "frism/logs"
"""Where those metrics are in the finished private folder."""
_PRIVATE_PARTIAL_FOLDER = "private"
_AN_INPUT = "an input"


class Output:
    """The destination of a job. Creating this object checks the destination, and only `writing` touches it.

    Args:
        path: A local folder, or one in a bucket.
        inputs: Paths that the output must not replace. `protect` adds more.
        overwrite: Whether an earlier output at `path` may be replaced.
        together: Whether the job can run on several hosts.

    Attributes:
        path: The destination, as an absolute path.
        partial: Where the output is built.
        work: The folder of run state. It outlives an interruption or a refusal, and is removed on success.
        private: The destination of what must not be uploaded with a model.
        private_partial: Where that is built. A job that writes nothing there gets no private folder.
    """

    def __init__(
        self, path: str | os.PathLike[str], inputs: Iterable[Path] = (), overwrite: bool = False, together: bool = False
    ) -> None:
        if not together:
            hosts.require_single_process("This job")
        self._overwrite = overwrite
        self._redactor = private.Redactor()
        self._is_remote = storage.is_remote(path)
        self.path = storage.as_path(path).resolve()
        if self._is_remote and not self.path.name:
            raise InputError(f"{self.path} is a whole bucket. Name a folder in it.")

        self._is_built_inside = not self._is_remote and storage.cannot_be_renamed(self.path)
        if self._is_built_inside:
            self.partial = self.path / partial.INNER_PARTIAL_FOLDER
        else:
            self.partial = partial.partial_folder(self.path)
        self.work = self.partial / partial.WORK_FOLDER
        self.private = private.private_folder(self.path)
        self.private_partial = self.work / _PRIVATE_PARTIAL_FOLDER

        self.protect([Path.cwd()], "the working directory")
        self.protect(inputs)
        self._check_destination()
        self._check_writable()
        self._check_nothing_in_the_way()

    @property
    def locations(self) -> dict[str, str]:
        """The fields of a result that say where a model, its private folder and its full report are."""
        return {"out": str(self.path), "private": str(self.private), "report": str(self.private / REPORT_FILE)}

    def protect(self, paths: Iterable[Path], what: str = _AN_INPUT) -> None:
        """Refuses a destination that is, or holds, one of `paths`. `what` says in the message what they are.

        For inputs, the targets of the links inside them are protected too.
        """
        # Walking a large folder is slow, and a link can only point into a destination that exists.
        follow_links = what == _AN_INPUT and not self._is_remote and self.path.exists()
        for path in paths:
            self._check_not_replaced(path, what, follow_links)

    def redact(self, value: Any) -> Any:
        """Returns the copy of a recipe or a result that may be published in a model's folder."""
        return self._redactor.redact(value)

    def write_records(self, command: str, **contents: Any) -> None:
        """Writes the whole record to the private folder, and its redacted copy to the model's."""
        run = uuid.uuid4().hex
        write_record(self.partial, command, run=run, **self.redact(contents))
        write_record(self.private_partial, command, run=run, paths=self._redactor.paths, **contents)

    @contextlib.contextmanager
    def writing(self, size: int = 0, largest_file: int = 0) -> Iterator[Path]:
        """Yields `partial`, emptied of all but run state. On success it is read back, and becomes `path`.

        Every host must enter it. The arguments are those of `check_disk_space`.
        """
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: stack.enter_context(self._claim_partial()))
            hosts.check_shared(self.work, "Give an --out that all hosts share, such as gs://BUCKET/NAME.")
            self.check_disk_space(size, largest_file)
            yield self.partial
            hosts.gather(None)  # Waits until every host has written its files.
            hosts.from_leader(lambda: mark_if_incomplete_in_transformers(self.partial))
            _add_checksums(self.partial)
            _add_checksums(self.private_partial)
            hosts.from_leader(self._publish)

    def check_disk_space(self, size: int, largest_file: int = 0) -> None:
        """Refuses an output of at least `size` bytes that the disk cannot hold. Call it while `writing`.

        A file on its way to a bucket is staged on the local disk, so give `largest_file` if one is larger than a shard.
        """

        def check() -> None:
            needed = size - self._cached_shard_bytes()
            staged = max(shard_cache.SHARD_BYTES, largest_file)
            disk_space.check_disk(self.path, needed, "The output", "Make room, or choose another output.", staged)

        hosts.run_on_all(check)

    def _cached_shard_bytes(self) -> int:
        """Returns the disk space of an interrupted run's shards. It counts as free: they are reused or removed."""
        if self._is_remote:
            return 0
        folders = self.work.rglob(f"{shard_cache.FOLDER_PREFIX}*")
        return sum(path.stat().st_size for folder in folders for path in storage.files_under(folder))

    def _check_not_replaced(self, path: Path, what: str, follow_links: bool) -> None:
        """Refuses a `path` that lies, in any spelling, in one of the folders that this output replaces."""
        if storage.is_remote(path) != self._is_remote:
            return
        if not self._is_remote:
            path = path.expanduser()
        spellings = [path.absolute(), path.resolve()]
        if follow_links:
            spellings += [link.resolve() for link in path.rglob("*") if link.is_symlink()]
        for folder in (self.path, self.partial, self.private):
            if any(spelling.is_relative_to(folder) for spelling in spellings):
                raise InputError(f"Writing {self.path} would replace {what} ({path}). Choose another output.")

    def _check_destination(self, read_weights: bool = False) -> None:
        """Refuses a destination that is neither absent, empty, nor an unchanged output that may be replaced."""
        if self.path.is_file():
            raise InputError(f"{self.path} exists and is a file. Choose another output.")
        if not overwriting.file_names(self.path):
            return
        foreign = overwriting.foreign_files(self.path, read_weights)
        if foreign:
            raise InputError(
                f"{self.path} exists already, and holds files that frism did not write or that were changed since: "
                f"{list_first(foreign)}. Even --overwrite leaves those alone. Choose another output, or move them."
            )
        if not self._overwrite and not partial.interrupted_publication(self.path):
            raise InputError(f"{self.path} exists already. Choose another output, or pass --overwrite to replace it.")

    def _check_writable(self) -> None:
        if self._is_remote:
            return
        ancestor = next(parent for parent in self.partial.parents if parent.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(f"Cannot create {self.path}: {ancestor} is not a writable folder. Choose another output.")

    def _check_nothing_in_the_way(self) -> None:
        """Refuses anything of the user's that happens to have the name of the partial or the private folder."""
        if self.partial.exists() and not self.work.is_dir() and not _is_empty_folder(self.partial):
            raise InputError(f"{self.partial} is in the way and is not an interrupted run. Move it.")
        if self.private.exists() and not private.run_id(self.private) and not _is_empty_folder(self.private):
            raise InputError(f"{self.private} is in the way, and frism did not write it. Move it.")

    @contextlib.contextmanager
    def _claim_partial(self) -> Iterator[None]:
        """Locks and empties the partial folder. After a failure it is removed, unless there is something to resume."""
        with self._lock():
            try:
                # In a bucket, reading the weights would download them all.
                self._check_destination(read_weights=not self._is_remote)
                self._clear_partial()
                yield
            except BaseException:
                if self.work.exists() and not self._has_run_state():
                    storage.remove(self.partial)
                raise

    def _clear_partial(self) -> None:
        """Removes all that an interrupted run has left, but for its run state."""
        for path in list(self.partial.iterdir()):
            if path.name != partial.WORK_FOLDER:
                storage.remove(path)
        storage.remove(self.work / publishing.FINISHED_FOLDER)
        storage.remove(self.private_partial)
        (self.private_partial / RECORD_FILE).parent.mkdir(parents=True, exist_ok=True)

    def _has_run_state(self) -> bool:
        """Returns whether `work` holds more than the lock, the unfinished private folder and logs."""
        for path in storage.files_under(self.work):
            parts = path.relative_to(self.work).parts
            # A job that runs several merges has a folder for each, with its logs inside.
            is_log = WORK_LOG_FOLDER in parts[:2]
            if not is_log and parts[0] not in (publishing.LOCK_FILE, _PRIVATE_PARTIAL_FOLDER):
                return True
        return False

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Creates `work`, and refuses to go on if another run is writing the same output."""
        self.work.mkdir(parents=True, exist_ok=True)
        lock_path = self.work / publishing.LOCK_FILE
        if self._is_remote:  # A bucket has no locks. The file only makes the folder exist.
            lock_path.write_bytes(b"")
            yield
            return
        lock = filelock.FileLock(lock_path)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing {self.path}. Wait for it, or choose another output.") from error
        try:
            yield
        finally:
            lock.release()

    def _publish(self) -> None:
        """Moves the output into place. The private folder goes first, so that a model that has appeared has it."""
        self._check_destination()  # Files may have been put there while the job ran.
        replaced_run = private.run_id(self.path)
        set_aside = publishing.publish_private_folder(self.private_partial, self.private)
        if self._is_remote or self._is_built_inside:
            publishing.publish_file_by_file(self.partial, self.path)
        else:
            publishing.publish_by_renaming(self.partial, self.path)
        if replaced_run:
            publishing.remove_private_folder_if_unused(set_aside or self.private, replaced_run, self.path)


def _add_checksums(folder: Path) -> None:
    """Reads every file of a finished folder back, and adds its length and checksum to the record."""
    file_lists = integrity.checksum_files(folder)
    if hosts.is_leader() and (folder / RECORD_FILE).exists():
        write_json(folder / RECORD_FILE, read_record(folder) | file_lists)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not overwriting.file_names(path)
