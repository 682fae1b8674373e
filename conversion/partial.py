"""Where an output is built before it gets its name, and how to tell that a folder is not finished.

The output `NAME` is built in the partial folder `NAME.partial`. Publishing is the step that turns one into the other.
"""

from pathlib import Path

from conversion.record import RECORD_FILE

WORK_FOLDER = ".frism-work"
"""The folder of run state, inside the partial folder."""
PUBLISHING_MARKER = "publishing"
"""A file in `WORK_FOLDER` that exists while files are moved into the output one by one. It lists them as JSON."""
INNER_PARTIAL_FOLDER = ".partial"
"""An output that cannot be renamed, such as a mount point, has its partial folder inside it, under this name."""


def partial_folder(path: Path) -> Path:
    """Returns the usual partial folder of an output."""
    return path.parent / f"{path.name}.partial"


def interrupted_publication(path: Path) -> Path | None:
    """Returns the `PUBLISHING_MARKER` of a run that was stopped while it moved its files into `path`, if any."""
    if not path.name or (path / RECORD_FILE).exists():  # The record is moved last.
        return None
    for folder in (partial_folder(path), path / INNER_PARTIAL_FOLDER):
        marker = folder / WORK_FOLDER / PUBLISHING_MARKER
        if marker.exists():
            return marker
    return None


def is_unfinished(path: Path) -> bool:
    """Returns whether `path` is a partial folder, or an output that only some files have reached."""
    is_partial = path.name.endswith(".partial") and (path / WORK_FOLDER).exists()
    return is_partial or interrupted_publication(path) is not None
