"""Finds a model in a folder, in a bucket or on the Hub. Small files come first; weights only when asked for."""

import dataclasses
import fnmatch
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from conversion import storage
from conversion.errors import InputError, first_line, list_first
from conversion.files import read_json
from conversion.partial import is_unfinished

ADAPTER_CONFIG = "adapter_config.json"
IGVLM_FOLDER, SOFT_PROMPT_FOLDER, FUSION_FOLDER = "igvlm", "soft_prompt", "visionfuse"
ATTACHED = (IGVLM_FOLDER, SOFT_PROMPT_FOLDER, FUSION_FOLDER)
"""Parts of a model that transformers does not load. They go wherever its tokenizer goes."""
NOT_FOR_TRANSFORMERS = (
    "this model has a trained part that transformers cannot run. Install frism-jax, and use frism_jax.load(MODEL)"
)
"""What stands under `transformers_weights` in the config of a model that has one of those parts."""
_WEIGHT_FILES = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.ot", "*.tflite"),
)
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.md", "*.py", "LICENSE*", "NOTICE*"]
_SMALL_FILES += ["LICENCE*", "COPYING*", "licenses/*", *(f"{name}/*" for name in ATTACHED)]
DECISIVE_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.*"]
DECISIVE_FILES += ["preprocessor_config.json", "processor_config.json", *(f"{name}/*" for name in ATTACHED)]
"""A model loads without most of these, and then behaves otherwise."""
FULL_PRECISION = "Use the full-precision model that it was made from."
_NAME_THE_FOLDER = "Name the folder that holds config.json and the safetensors files."
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")


@dataclasses.dataclass(frozen=True)
class Source:
    """A model's folder. `revision` is the Hub commit, or None for a local folder."""

    name: str
    folder: Path
    revision: str | None = None
    bucket: Path | None = None
    """Where a remote model's weights stay. `folder` then holds copies of its other files."""
    adapter: "Source | None" = None
    """A PEFT adapter that is to be folded into this model as it is read."""

    @property
    def label(self) -> str:
        """What the user called it."""
        return (self.adapter or self).name

    @property
    def homes(self) -> list[Path]:
        return [own.home for own in (self, self.adapter) if own]

    @property
    def attached(self) -> list[str]:
        return [name for name in ATTACHED if (self.folder / name).is_dir()]

    @property
    def home(self) -> Path:
        """The folder with the weights."""
        return self.bucket or self.folder

    @property
    def pinned(self) -> str:
        """A name that finds the same files again, from any working directory."""
        if self.adapter:
            return self.adapter.pinned
        return f"{self.name}@{self.revision}" if self.revision else str(self.home)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @functools.cached_property
    def is_adapter(self) -> bool:
        """Whether this is a PEFT adapter. Trainers often leave a config.json beside one, but no model weights."""
        if not (self.folder / ADAPTER_CONFIG).is_file():
            return False
        self.fetch(["model.safetensors"])
        return not any(path for name in ("model.safetensors*", "pytorch_model.bin*") for path in self.home.glob(name))

    def side_files(self) -> list[Path]:
        """All files beside the weights. `model_files` says which of them an output gets."""
        skipped = (*_WEIGHT_FILES, "*.index.json", ADAPTER_CONFIG, ".*")
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        own = sorted(p for p in paths if p.is_file() and not any(fnmatch.fnmatch(p.name, s) for s in skipped))
        return own + [path for name in ATTACHED for path in storage.files_under(self.folder / name)]

    def fetch(self, files: list[str]) -> None:
        """Downloads `files` into `folder`, if the model is on the Hub."""
        if self.revision:
            _download(self.name, self.revision, files)


def split_hub_id(name: str) -> tuple[str, str | None] | None:
    """The repository and revision of `owner/name@revision`, or None if it cannot be a Hub id."""
    match = _HUB_ID.fullmatch(name)
    return (match["repo"], match["revision"]) if match else None


def same_model(first: str | None, second: str | None) -> bool:
    """Whether two names are one Hub id or spell one folder."""
    return bool(first and second) and len({os.path.realpath(os.path.expanduser(n or "")) for n in (first, second)}) == 1


def locate(model: str | os.PathLike[str], adapters: bool = False) -> Source:
    """As `find`, and checks that it is a model that we can read."""
    source = find(model)
    if not (adapters and source.is_adapter):
        _check_kind(source)
    return source


def find(model: str | os.PathLike[str]) -> Source:
    """Resolves a folder, an address or a Hub id with an optional `@revision`."""
    path = storage.as_path(model)
    name = str(path) if storage.is_remote(path) else os.fspath(model)
    if name and path.is_dir():
        if is_unfinished(path):
            raise InputError(f"{name} is not complete. Run the command that was writing it again.")
        return source_at(path, name)
    if path.is_file():
        fix = f"GGUF cannot be read. {FULL_PRECISION}" if path.suffix.lower() == ".gguf" else _NAME_THE_FOLDER
        raise InputError(f"{name} is a file. {fix}")
    if hub_id := split_hub_id(name):
        folder = _download(*hub_id, _SMALL_FILES)
        return Source(hub_id[0], folder, folder.name)
    raise InputError(f"There is no folder '{name}'. Give a model folder or a Hub id (owner/name).")


def source_at(folder: Path, name: str | None = None) -> Source:
    """The model in a folder that is known to hold one, such as an output that is being written."""
    return _in_bucket(folder) if storage.is_remote(folder) else Source(name or str(folder), folder.resolve())


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="frism-")


def scratch_folder() -> Path:
    """A new one, which lasts as long as the process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def _in_bucket(bucket: Path) -> Source:
    if (bucket / "orbax").exists():
        storage.require_local(bucket, "A model in the Orbax format")
    folder = Path(_scratch().name) / xxhash.xxh3_64_hexdigest(str(bucket).encode())
    storage.remove(folder)
    folder.mkdir()
    for path in [*bucket.iterdir(), *bucket.glob("additional_chat_templates/*"), *bucket.glob("licenses/*/*")]:
        if not any(fnmatch.fnmatch(path.name, pattern) for pattern in _WEIGHT_FILES) and path.is_file():
            storage.copy_file(path, folder / str(path.relative_to(bucket)))
    for name in ATTACHED:
        storage.copy_folder(bucket / name, folder / name)
    return Source(str(bucket), folder, bucket=bucket)


def _check_kind(source: Source) -> None:
    if source.is_adapter:
        raise InputError(f"{source.name} is a PEFT adapter, which can be run, or be a donor. Name a whole model.")
    if not (source.folder / "config.json").is_file():
        raise InputError(f"{source.name} has no config.json. Give a full-precision Hugging Face model.")
    if (source.folder / ADAPTER_CONFIG).is_file():
        source.fetch(["adapter_model.*"])
        if any(source.home.glob("adapter_model.*")):
            raise InputError(
                f"{source.name} holds both whole weights and a PEFT adapter, which transformers adds to them only if "
                "peft is installed. Move the adapter's files to a folder of their own, and name the one that you mean."
            )
    levels = [source.config, *(own for own in source.config.values() if isinstance(own, dict))]
    if any(level.get(key) for level in levels for key in ("quantization_config", "compression_config", "quantization")):
        raise InputError(f"{source.name} is quantised. {FULL_PRECISION}")


def _offline(repo: str, snapshot: Path) -> Path:
    """Whoever needs absent weights will name them. An absent template or config would silently change the model."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        names = [file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        return snapshot
    needed = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in DECISIVE_FILES)]
    if absent := [name for name in needed if not (snapshot / name).exists()]:
        raise InputError(
            f"The Hub cannot be reached, and the cached copy of {repo} lacks {list_first(absent)}. "
            f"With a network, run: hf download {repo}"
        )
    return snapshot


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import httpx

    try:
        return Path(str(snapshot_download(repo, revision=revision, allow_patterns=patterns)))
    except errors.IncompleteSnapshotError as error:
        return _offline(repo, Path(error.snapshot_path))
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
