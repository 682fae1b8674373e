"""Paths on a disk or in a bucket, such as `gs://bucket/folder`. A bucket cannot rename, append or seek to write."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from conversion.errors import InputError, first_line

LOCAL_PREFIX = "local:"
"""Marks a name that stands for a local path in a model's public files."""
_ADDRESS = re.compile(r"[a-z][a-z0-9]+://")
_FLATTENED = re.compile(r"^(gs|gcs|s3):/(?!/)")
"""What `pathlib.Path` makes of an address."""


def _text(name: str | os.PathLike[str]) -> str:
    return _FLATTENED.sub(r"\1://", os.fspath(name) if isinstance(name, os.PathLike) else str(name))


def is_remote(name: str | os.PathLike[str]) -> bool:
    return bool(_ADDRESS.match(_text(name)))


def can_be_path(text: str) -> bool:
    try:
        encoded = os.fsencode(text)
    except UnicodeError:
        return False
    return b"\0" not in encoded and len(encoded) < 4096 and all(len(part) < 256 for part in encoded.split(b"/"))


def as_path(name: str | os.PathLike[str]) -> Path:
    """A local path, or one with the same methods for an address that fsspec knows and that can be reached."""
    if not is_remote(name):
        if not can_be_path(text := os.path.expanduser(name)):
            raise InputError(f"{text[:80]!r} cannot be a path: it is too long, or has a forbidden character. Mend it.")
        if text.startswith(LOCAL_PREFIX) and not os.path.exists(text):
            raise InputError(
                f"'{text}' stands for a path on the machine that made this model, and the .private folder that has "
                "the path is not beside the model. Put it there, or give the path in its place."
            )
        return Path(text)
    try:
        path, bucket = address(_text(name)), bucket_of(name)
        has_bucket = path.exists() or bucket.endswith("://") or _remote(path)[0].exists(bucket)
    except Exception as error:  # Each file system has its own errors for addresses, credentials and networks.
        raise InputError(f"Cannot reach {name} ({first_line(error)}). Check the address and credentials.") from error
    if not has_bucket:  # Making a folder there would create it.
        raise InputError(f"There is no bucket {bucket}, or you may not see it. Check {name}.")
    return path


def address(text: str) -> Path:
    from upath import UPath

    return cast(Path, UPath(text.rstrip("/"), use_listings_cache=False))  # Other hosts write there too.


def bucket_of(name: str | os.PathLike[str]) -> str:
    return "/".join(_text(name).split("/")[:3])


def require_local(name: str | os.PathLike[str], what: str) -> None:
    if is_remote(name):
        raise InputError(f"{what} must be on a local disk, not at {name}. Use a folder, and copy it.")


def _remote(path: Path) -> tuple[Any, str]:
    remote = cast(Any, path)
    return remote.fs, remote.path


def read_range(path: Path, start: int, end: int) -> bytes:
    """Bytes of a remote file, in one request."""
    system, name = _remote(path)
    return system.cat_file(name, start=start, end=end) if end > start else b""


def version(path: Path) -> str:
    """Changes whenever a remote file is written, and costs no download."""
    system, name = _remote(path)
    return system.ukey(name)


def files_under(folder: Path) -> list[Path]:
    if not is_remote(folder):
        return sorted(path for path in folder.rglob("*") if path.is_file())
    system, name = _remote(folder)
    # Consoles and mounts mark a folder with an object whose name ends in a slash.
    found = [key for key in sorted(system.find(name)) if key != name and not key.endswith("/")]
    return [folder / key[len(name) :].lstrip("/") for key in found]


def copy_file(source: Path, target: Path) -> None:
    """Between a disk and a bucket either way, or within one of them."""
    if not is_remote(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source):
        system, name = _remote(source)
        system.cp_file(name, _remote(target)[1]) if is_remote(target) else system.get_file(name, str(target))
    elif is_remote(target):
        system, name = _remote(target)
        system.put_file(str(source), name)
    else:
        shutil.copyfile(source, target)


def move_file(source: Path, target: Path) -> None:
    """Within one disk, or within a bucket."""
    if is_remote(source):
        copy_file(source, target)
        source.unlink()
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def move_folder(source: Path, target: Path) -> None:
    """`target` must not exist. On a disk it appears whole, also if it is another disk than that of `source`."""
    if is_remote(source):
        copy_folder(source, target)
        remove(source)
        return
    arriving = target.with_name(f".{target.name}.arriving")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.parent != target.parent:
        remove(arriving)
        source = Path(shutil.move(source, arriving))
        flush(source)
    source.rename(target)


def cannot_be_renamed(folder: Path) -> bool:
    """Returns whether a local folder exists and is a mount point, or lies in a folder that cannot be written to."""
    if not folder.is_dir():
        return False
    import psutil

    # `ismount` alone misses a folder that is bound to another place on the same disk.
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    return os.path.ismount(folder) or str(folder) in mounts or not os.access(folder.parent, os.W_OK)


def default_cache() -> Path:
    """Returns `$FRISM_CACHE`, or else `frism-jax` in the user's cache folder."""
    return as_path(os.environ.get("FRISM_CACHE") or user_cache())


def user_cache() -> Path:
    return (Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "frism-jax").expanduser()


def link_file(source: Path, target: Path) -> None:
    """A second name, or in a bucket a copy. On a disk that has no hard links the file is moved."""
    if is_remote(source):
        return copy_file(source, target)
    try:
        os.link(source, target)
    except OSError:
        source.replace(target)


def flush(folder: Path) -> None:
    """Until all under a local folder is on the disk. A write that the disk cannot take may fail only now."""
    for path in [*folder.rglob("*"), folder] if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


def stamp(path: Path) -> str:
    """Changes when the file is written. It is not read."""
    return version(path) if is_remote(path) else f"{(own := path.stat()).st_size}:{own.st_mtime_ns}"


def stamps(folder: Path) -> dict[str, str]:
    return {str(path): stamp(path) for path in files_under(folder)}


def copy_folder(source: Path, target: Path) -> None:
    for path in files_under(source):
        copy_file(path, target / str(path.relative_to(source)))


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if is_remote(path):
        for file in [path] if path.is_file() else files_under(path):
            file.unlink()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_empty_folders(parent: Path, names: Iterable[str]) -> None:
    """Removes each of the named folders in `parent` that has no file left in it."""
    for name in names:
        if not files_under(parent / name) and (parent / name).is_dir():
            remove(parent / name)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A local file to write `path` through. A remote one is uploaded whole, on success."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="frism-") as folder:
        yield Path(folder) / path.name
        copy_file(Path(folder) / path.name, path)
