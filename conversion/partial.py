"""Where an output is built before it gets its name, and how to tell that a folder is not finished."""

from pathlib import Path

from conversion.record import RECORD_FILE

WORK = ".frism-work"
"""The folder of run state, inside the partial folder."""
PUBLISHING = "publishing"
"""A file in `WORK` that exists while files are moved into the output one by one. It lists their names as JSON."""
INSIDE = ".partial"
"""The partial folder of an output that cannot be renamed, such as a mount point, lies inside it under this name."""


def partial_folder(path: Path) -> Path:
    """Returns the usual partial folder of an output."""
    return path.parent / f"{path.name}.partial"


def interrupted_publication(path: Path) -> Path | None:
    """Returns the `PUBLISHING` file of a run that was stopped while it moved its files into `path`, if there is one."""
    if not path.name or (path / RECORD_FILE).exists():
        return None
    markers = (partial / WORK / PUBLISHING for partial in (partial_folder(path), path / INSIDE))
    return next((marker for marker in markers if marker.exists()), None)


def is_unfinished(path: Path) -> bool:
    """Returns whether `path` is a partial folder, or an output that only some files have reached."""
    is_partial = path.name.endswith(".partial") and (path / WORK).exists()
    return is_partial or interrupted_publication(path) is not None
