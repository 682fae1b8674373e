"""Downloads files from the Hugging Face Hub, and explains its failures."""

import re
from pathlib import Path

from conversion.errors import InputError, first_line, list_first
from conversion.filenames import BEHAVIOUR_PATTERNS, matches_any

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")


def split_hub_id(name: str) -> tuple[str, str | None] | None:
    """Returns the repository and the revision of `owner/name@revision`, or None if `name` cannot be a Hub id."""
    match = _HUB_ID.fullmatch(name)
    return (match["repo"], match["revision"]) if match else None


def download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads the files that match `patterns`, and returns the snapshot's folder, whose name is the commit.

    If the Hub cannot be reached, an incomplete snapshot in the cache is used, unless it lacks a config or a template.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import httpx

    try:
        return Path(str(snapshot_download(repo, revision=revision, allow_patterns=patterns)))
    except errors.IncompleteSnapshotError as error:
        snapshot = Path(error.snapshot_path)
        _check_cached_snapshot(repo, snapshot)
        return snapshot
    except errors.GatedRepoError as error:
        raise InputError(f"{repo} is gated. Accept its terms on the Hub, then run 'hf auth login'.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision '{revision}'. Check the part after '@'.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"'{repo}' is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model run 'hf auth login'."
        ) from error
    except (errors.EntryNotFoundError, httpx.HTTPError, ConnectionError) as error:
        raise InputError(
            f"'{repo}' is not a folder, and the Hub did not supply it ({first_line(error.__cause__ or error)}). "
            "Check the name and the network, or give a local folder."
        ) from error


def _check_cached_snapshot(repo: str, snapshot: Path) -> None:
    """Refuses a snapshot that lacks a file whose absence would silently change the model.

    Missing weights are left to whoever opens them, since some commands need none.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        names = [file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        return
    required_names = [name for name in names if matches_any(name, BEHAVIOUR_PATTERNS)]
    missing = [name for name in required_names if not (snapshot / name).exists()]
    if missing:
        raise InputError(
            f"The Hub cannot be reached, and the cached copy of {repo} lacks {list_first(missing)}. "
            f"With a network, run: hf download {repo}"
        )
