"""Finds a model in a folder or on the Hub. Small files come first; weights only when asked for."""

import dataclasses
import fnmatch
import functools
import os
import re
from pathlib import Path
from typing import Any

from conversion.errors import InputError, first_line
from conversion.files import read_json

_WEIGHT_FILES = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.ot", "*.tflite"),
)
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.md", "*.py", "LICENSE*", "NOTICE*"]
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")


@dataclasses.dataclass(frozen=True)
class Source:
    """A model's folder. `revision` is the Hub commit, or None for a local folder."""

    name: str
    folder: Path
    revision: str | None = None

    @property
    def pinned(self) -> str:
        """A name that finds the same files again, from any working directory."""
        return f"{self.name}@{self.revision}" if self.revision else str(self.folder)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def side_files(self) -> list[Path]:
        """The files beside the weights: configs, tokenizer, templates, licence."""
        skipped = (*_WEIGHT_FILES, "*.index.json", ".*")
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        return sorted(p for p in paths if p.is_file() and not any(fnmatch.fnmatch(p.name, s) for s in skipped))

    def fetch(self, files: list[str]) -> None:
        """Downloads `files` into `folder`, if the model is on the Hub."""
        if self.revision:
            _download(self.name, self.revision, files)


def split_hub_id(name: str) -> tuple[str, str | None] | None:
    """The repository and revision of `owner/name@revision`, or None if it cannot be a Hub id."""
    match = _HUB_ID.fullmatch(name)
    return (match["repo"], match["revision"]) if match else None


def locate(model: str | os.PathLike[str]) -> Source:
    """Resolves a folder, or a Hub id with an optional `@revision`, and checks that we can read it."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if name and path.is_dir():
        source = Source(name, path.resolve())
    elif path.is_file():
        raise InputError(f"{name} is a file. Name the folder that holds config.json and the safetensors files.")
    elif hub_id := split_hub_id(name):
        folder = _download(*hub_id, _SMALL_FILES)
        source = Source(hub_id[0], folder, folder.name)
    else:
        raise InputError(f"There is no folder '{name}'. Give a model folder or a Hub id (owner/name).")
    _check_kind(source)
    return source


def _check_kind(source: Source) -> None:
    if not (source.folder / "config.json").is_file():
        if (source.folder / "adapter_config.json").is_file():
            raise InputError(f"{source.name} is a PEFT adapter. Fold it into its base model and use that.")
        raise InputError(f"{source.name} has no config.json. Give a full-precision Hugging Face model.")
    if source.config.get("quantization_config"):
        raise InputError(f"{source.name} is quantised. Use the full-precision model that it was made from.")


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import httpx

    try:
        return Path(str(snapshot_download(repo, revision=revision, allow_patterns=patterns)))
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)  # Offline. Whoever needs a file that is absent will name it.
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
