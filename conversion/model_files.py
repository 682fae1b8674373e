"""Which of a model's files go into an output, beside its weights. Everything else in its folder may be private."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from conversion import storage
from conversion.filenames import ATTACHED_FOLDERS as ATTACHED
from conversion.filenames import NOT_FOR_TRANSFORMERS
from conversion.files import read_json, read_text, write_json
from conversion.record import CARD_FILE, REPORT_FILE
from conversion.source import Source, split_hub_id

LICENCE_FOLDER = "licenses"
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER_FILES = (
    r"tokenizer\.json|tekken\.json|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
    r"|(tokenizer|spiece|sentencepiece|sentencepiece\.bpe|tiktoken)\.model(\.v\d+)?|[\w.-]+\.tiktoken"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_LICENCE = (
    r"(((MODEL|CODE|DATA|WEIGHTS)[-_])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)"
    r"([-_.](MODEL|CODE|DATA|WEIGHTS|APACHE|MIT)|-[A-Za-z0-9-]+(\.\d+)*)?|[Ll]icen[cs]e|[Nn]otice)(\.txt|\.md|\.rst)?"
)
_LICENCE_FILES = rf"({LICENCE_FOLDER}/[^/]+/)?{_LICENCE}"
_PLAIN_FILES = "|".join([*map(re.escape, _CONFIGS), _TOKENIZER_FILES, _LICENCE_FILES])
_ALLOWED = re.compile(
    rf"{_PLAIN_FILES}|igvlm/guide\.safetensors|soft_prompt/vectors\.safetensors|visionfuse/fusion\.json"
    rf"|(igvlm/text_encoder|visionfuse/member-\d+)/(model\.safetensors|{_PLAIN_FILES})"
)
_PATH_KEY = re.compile(r".*_(path|file|dir|tower)")
_ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:|[a-z0-9]+:/|/[^/\s]+)[/\\].+")
_TEXT_KEY = re.compile(r"content|.*_tokens?|.*template|.*message")
"""The values of these keys are text for the model, whatever they look like."""
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+)|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)
_ARCHITECTURE_PREFIX = "NeedsFrismJax"


def _name(source: Source, path: Path) -> str:
    return path.relative_to(source.folder).as_posix()


def licence_files(source: Source) -> list[Path]:
    """Returns the model's licences and notices, and those of its parents if it is a merge itself."""
    paths = [*source.folder.iterdir(), *source.folder.glob(f"{LICENCE_FOLDER}/*/*")]
    return sorted(path for path in paths if re.fullmatch(_LICENCE_FILES, _name(source, path)) and path.is_file())


def model_files(source: Source) -> list[Path]:
    """Returns the files that a copy of the model needs beside its weights."""
    allowed = [path for path in source.side_files() if _ALLOWED.fullmatch(_name(source, path))]
    return sorted({*allowed, *licence_files(source), *_custom_code(source)})


def files_left_out(source: Source) -> list[str]:
    """Returns the names of the files that are not copied, but for those that an output has in a new version."""
    kept = set(model_files(source))
    left_out = [path for path in source.side_files() if path not in kept and path.name not in (CARD_FILE, REPORT_FILE)]
    return [_name(source, path) for path in left_out]


def _custom_code(source: Source) -> set[Path]:
    """Returns the modules that the configs name under `auto_map`, and those that they import. None is run."""
    wanted: list[str] = []
    for name in _CONFIGS:
        if (source.folder / name).is_file():
            auto_map = read_json(source.folder / name).get("auto_map")
            wanted += re.findall(r"['\"](\w+)\.\w+['\"]", str(auto_map))
    found: set[Path] = set()
    while wanted:
        path = source.folder / f"{wanted.pop()}.py"
        if path not in found and path.is_file():
            found.add(path)
            wanted += ["".join(groups) for groups in _RELATIVE_IMPORT.findall(read_text(path))]
    return found


def copy_model_files(source: Source, folder: Path, dtype: str | None = None, only: Collection[str] = ()) -> None:
    """Copies `model_files` into `folder`, byte for byte but for local paths in a config and a changed `dtype`.

    `only` names the files to copy, if that is not all.
    """
    for path in model_files(source):
        if only and _name(source, path) not in only:
            continue
        target = folder / _name(source, path)
        storage.copy_file(path, target)
        if path.name not in _CONFIGS:
            continue
        original = read_json(path)
        config = _without_paths(original)
        if dtype and path == source.folder / "config.json":
            config = _with_dtype(config, dtype)
        if config != original:
            write_json(target, config)


def _without_paths(value: Any, key: str = "") -> Any:
    """transformers and trainers note in a config where its model and its vocabulary were loaded from."""
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(key) or value.startswith(("http://", "https://")):
        return value
    name = PurePosixPath(value.replace("\\", "/")).name
    if key.endswith("_file"):
        return value if name == value else None  # With None, transformers looks in the model's folder.
    is_path = _ABSOLUTE_PATH.fullmatch(value) or (_PATH_KEY.fullmatch(key) and not split_hub_id(value))
    return name if is_path or key.endswith("name_or_path") else value


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    def rewrite(key: str, value: Any) -> Any:
        if key in ("dtype", "torch_dtype") and value:
            return dtype
        return _with_dtype(value, dtype) if isinstance(value, dict) else value

    return {key: rewrite(key, value) for key, value in config.items()}


def needs_frism_jax(folder: Path) -> bool:
    """Returns whether the model in `folder` has a part that transformers does not know."""
    return any(storage.files_under(folder / name) for name in ATTACHED)


def forget_weights_file(folder: Path) -> None:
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
    if not (folder / "config.json").is_file():
        return
    original = read_json(folder / "config.json")
    config, is_marked = dict(original), needs_frism_jax(folder)
    if is_marked:
        config["transformers_weights"] = NOT_FOR_TRANSFORMERS
    elif config.get("transformers_weights") == NOT_FOR_TRANSFORMERS:
        del config["transformers_weights"]
    if config.get("architectures"):
        prefix = _ARCHITECTURE_PREFIX if is_marked else ""
        config["architectures"] = [prefix + name.removeprefix(_ARCHITECTURE_PREFIX) for name in config["architectures"]]
    if config != original:
        write_json(folder / "config.json", config)
