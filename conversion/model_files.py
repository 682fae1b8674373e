"""Decides which of a model's side files go into an output, and copies them. Any other file may be private."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from conversion import storage
from conversion.config_dtype import with_dtype
from conversion.filenames import ADDON_FOLDERS, LICENCE_FOLDER, NOT_FOR_TRANSFORMERS
from conversion.files import read_json, read_text, write_json
from conversion.hub import split_hub_id
from conversion.record import CARD_FILE, REPORT_FILE
from conversion.source import Source

_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER_PATTERN = (
    r"tokenizer\.json|tekken\.json|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
    r"|(tokenizer|spiece|sentencepiece|sentencepiece\.bpe|tiktoken)\.model(\.v\d+)?|[\w.-]+\.tiktoken"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_LICENCE_NAME_PATTERN = (
    r"(((MODEL|CODE|DATA|WEIGHTS)[-_])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)"
    r"([-_.](MODEL|CODE|DATA|WEIGHTS|APACHE|MIT)|-[A-Za-z0-9-]+(\.\d+)*)?|[Ll]icen[cs]e|[Nn]otice)(\.txt|\.md|\.rst)?"
)
"""Matches names such as `LICENSE`, `MODEL_LICENSE.md`, `LICENSE-APACHE-2.0` and `notice.txt`."""
_LICENCE_PATTERN = rf"({LICENCE_FOLDER}/[^/]+/)?{_LICENCE_NAME_PATTERN}"
_STANDARD_FILE_PATTERN = "|".join([*map(re.escape, _CONFIG_FILES), _TOKENIZER_PATTERN, _LICENCE_PATTERN])
_COPIED_FILE = re.compile(
    rf"{_STANDARD_FILE_PATTERN}|igvlm/guide\.safetensors|soft_prompt/vectors\.safetensors|visionfuse/fusion\.json"
    rf"|(igvlm/text_encoder|visionfuse/member-\d+)/(model\.safetensors|{_STANDARD_FILE_PATTERN})"
)
"""Matches the relative name of every side file that is copied, but for custom code."""

_PATH_KEY = re.compile(r".*_(path|file|dir|tower)")
_ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:|[a-z0-9]+:/|/[^/\s]+)[/\\].+")
"""Matches a path that starts at the home folder, a Windows drive, a bucket or the root."""
_TEXT_KEY = re.compile(r"content|.*_tokens?|.*template|.*message")
"""The values of these keys are text for the model, even if they look like paths."""
_AUTO_MAP_MODULE = re.compile(r"['\"](\w+)\.\w+['\"]")
"""Captures the module in an `auto_map` entry such as "modeling_foo.FooModel"."""
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.\s+import\s+|(?:from|import)\s+\.)(\w+)", re.MULTILINE)
"""Captures the module in `from . import module` and in `from .module import name`."""
_ARCHITECTURE_PREFIX = "NeedsFrismJax"


def _relative_name(source: Source, path: Path) -> str:
    return path.relative_to(source.folder).as_posix()


def licence_files(source: Source) -> list[Path]:
    """Returns the model's licences and notices, and those of its parents if it is a merge itself."""
    candidates = [*source.folder.iterdir(), *source.folder.glob(f"{LICENCE_FOLDER}/*/*")]
    licences = [path for path in candidates if re.fullmatch(_LICENCE_PATTERN, _relative_name(source, path))]
    return sorted(path for path in licences if path.is_file())


def model_files(source: Source) -> list[Path]:
    """Returns the files that a copy of the model needs beside its weights."""
    known_files = [path for path in source.side_files() if _COPIED_FILE.fullmatch(_relative_name(source, path))]
    return sorted({*known_files, *licence_files(source), *_custom_code(source)})


def files_left_out(source: Source) -> list[str]:
    """Returns the names of the side files that are not copied, but for the card and the report, which are rewritten."""
    copied = set(model_files(source))
    not_copied = [path for path in source.side_files() if path not in copied]
    return [_relative_name(source, path) for path in not_copied if path.name not in (CARD_FILE, REPORT_FILE)]


def _custom_code(source: Source) -> set[Path]:
    """Returns the modules that the configs name under `auto_map`, and those that they import. None of them is run."""
    pending_modules: list[str] = []
    for name in _CONFIG_FILES:
        if (source.folder / name).is_file():
            auto_map = read_json(source.folder / name).get("auto_map")
            pending_modules += _AUTO_MAP_MODULE.findall(str(auto_map))  # Its values may be strings, lists or None.
    paths: set[Path] = set()
    while pending_modules:
        path = source.folder / f"{pending_modules.pop()}.py"
        if path not in paths and path.is_file():
            paths.add(path)
            pending_modules += _RELATIVE_IMPORT.findall(read_text(path))
    return paths


def copy_model_files(source: Source, folder: Path, dtype: str | None = None, only: Collection[str] = ()) -> None:
    """Copies `model_files(source)` into `folder`. They stay the same byte for byte, but for local paths in a config.

    `dtype` replaces the one that config.json declares. `only` names the files to copy, if that is not all of them.
    """
    for path in model_files(source):
        name = _relative_name(source, path)
        if only and name not in only:
            continue
        storage.copy_file(path, folder / name)
        if path.name not in _CONFIG_FILES:
            continue
        original = read_json(path)
        config = _without_paths(original)
        if dtype and name == "config.json":
            config = with_dtype(config, dtype)
        if config != original:
            write_json(folder / name, config)


def _without_paths(value: Any, key: str = "") -> Any:
    """Returns a config's value, which stands under `key`, with every local path cut down to its last part.

    transformers and trainers note in a config where its model and its vocabulary were loaded from.
    """
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(key) or value.startswith(("http://", "https://")):
        return value
    last_part = PurePosixPath(value.replace("\\", "/")).name
    if key.endswith("_file"):
        return value if value == last_part else None  # With None, transformers looks in the model's folder.
    if key.endswith("name_or_path") or _ABSOLUTE_PATH.fullmatch(value):
        return last_part
    is_relative_path = _PATH_KEY.fullmatch(key) and not split_hub_id(value)
    return last_part if is_relative_path else value


def needs_frism_jax(folder: Path) -> bool:
    """Returns whether the model in `folder` has a part that transformers does not know."""
    return any(storage.files_under(folder / name) for name in ADDON_FOLDERS)


def remove_weights_file_from_config(folder: Path) -> None:
    """Removes `transformers_weights` from the config: it names a file that newly written weights may not have."""
    config = read_json(folder / "config.json")
    if "transformers_weights" in config:
        del config["transformers_weights"]
        write_json(folder / "config.json", config)


def mark_if_incomplete_in_transformers(folder: Path) -> None:
    """Makes other libraries refuse a model of which they would load only a part, and lifts that from any other model.

    transformers quotes `transformers_weights` in its error if that is no file's name. Servers and converters choose
    their code by `architectures`. The config and the processor still load everywhere.
    """
    path = folder / "config.json"
    if not path.is_file():
        return
    original = read_json(path)
    config = dict(original)
    is_incomplete = needs_frism_jax(folder)
    if is_incomplete:
        config["transformers_weights"] = NOT_FOR_TRANSFORMERS
    elif config.get("transformers_weights") == NOT_FOR_TRANSFORMERS:
        del config["transformers_weights"]
    if config.get("architectures"):
        prefix = _ARCHITECTURE_PREFIX if is_incomplete else ""
        config["architectures"] = [prefix + name.removeprefix(_ARCHITECTURE_PREFIX) for name in config["architectures"]]
    if config != original:
        write_json(path, config)
