"""The config, tokenizer, processor and chat template of a base model with an adapter on it.

Trainers save these beside the adapter. Where the adapter has them they are what it was trained with, so they rule.
"""

import dataclasses
from pathlib import Path
from typing import Any

from conversion.files import read_json, read_text, write_json
from conversion.layout import TEXT_CONFIG_KEYS
from conversion.source import Source, scratch_folder
from conversion.tokens import end_of_sequence_id

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (*_VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json")
_TEMPLATE_FILES = ("processor_config.json", "chat_template.json", "chat_template.jinja", "tokenizer_config.json")
"""In the order in which transformers' processors look for a template."""
_OTHER_FILES = ("generation_config.json", "preprocessor_config.json")


def adapter_side_files(adapter: Source) -> list[Path]:
    """Returns the adapter's files that take the place of the base's."""
    paths = [adapter.folder / name for name in (*_TOKENIZER_FILES, *_TEMPLATE_FILES, *_OTHER_FILES)]
    return [path for path in paths if path.is_file()]


def stored_templates(source: Source) -> list[str]:
    """Returns the chat templates in a model's files. The first is the one that a processor uses."""
    templates = []
    for name in _TEMPLATE_FILES:
        path = source.folder / name
        if not path.is_file():
            continue
        template = read_text(path) if path.suffix == ".jinja" else read_json(path).get("chat_template")
        if isinstance(template, str):
            templates.append(template)
    return templates


def with_adapter_settings(source: Source) -> Source:
    """Returns the source with the files of its `adapter`, if it has one."""
    return with_adapter_files(source, source.adapter) if source.adapter else source


def with_adapter_files(base: Source, adapter: Source, vocab_size: int | None = None, untie: bool = False) -> Source:
    """Returns `base` with a temporary folder, in which the adapter's files take the place of its own.

    `vocab_size` and `untie` change the config, for an adapter that resized the embedding or untied the head.
    """
    adapter_files = {path.name: path for path in adapter_side_files(adapter)}
    if not adapter_files and vocab_size is None and not untie:
        return base

    files = {path.name: path for path in base.folder.iterdir()}
    if adapter_files.keys() & _VOCABULARY_FILES:  # The files of two tokenizers must not be mixed.
        files = {name: path for name, path in files.items() if name not in _TOKENIZER_FILES}
    folder = scratch_folder()
    for name, path in (files | adapter_files).items():
        (folder / name).symlink_to(path)
    combined = dataclasses.replace(base, folder=folder, bucket=base.home)

    if vocab_size is not None or untie:
        _replace_json(folder / "config.json", _changed_config(base.config, vocab_size, untie))
    _settle_template(combined, base, adapter)
    _add_stop_token(combined, base)
    return combined


def _replace_json(path: Path, content: dict[str, Any]) -> None:
    path.unlink(missing_ok=True)  # It is a link to an input, which must not be written through.
    write_json(path, content)


def _changed_config(config: dict[str, Any], vocab_size: int | None, untie: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {} if vocab_size is None else {"vocab_size": vocab_size}
    if untie:
        changes["tie_word_embeddings"] = False
    nested = {key: config[key] | changes for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)}
    if nested and "vocab_size" not in config:
        changes.pop("vocab_size", None)
    return config | changes | nested


def _settle_template(combined: Source, base: Source, adapter: Source) -> None:
    """Leaves one chat template in force: the adapter's if it has a new one, and otherwise the base's.

    A VLM's tokenizer may have a template for text alone. An adapter's copy of that is no new template, and must not
    displace the processor's, which knows of images.
    """
    base_templates = stored_templates(base)
    new_templates = [template for template in stored_templates(adapter)[:1] if template not in base_templates]
    wanted = (new_templates or base_templates)[:1]
    if not wanted or (not new_templates and stored_templates(combined)[:1] == wanted):
        return
    folder = combined.folder
    for name in ("chat_template.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(wanted[0], encoding="utf-8")
    processor_config = folder / "processor_config.json"
    if processor_config.is_file():
        content = read_json(processor_config)
        content.pop("chat_template", None)
        _replace_json(processor_config, content)


def _add_stop_token(combined: Source, base: Source) -> None:
    """If the adapter's tokenizer ends a sequence with another token than the base's, generation must stop there."""
    stop_id = end_of_sequence_id(combined)
    if stop_id is None or stop_id == end_of_sequence_id(base):
        return
    path = combined.folder / "generation_config.json"
    settings = read_json(path) if path.is_file() else {}
    known = settings.get("eos_token_id", base.config.get("eos_token_id"))
    known_ids = known if isinstance(known, list) else [known]
    others = [id for id in known_ids if id not in (None, stop_id)]
    _replace_json(path, settings | {"eos_token_id": [stop_id, *others]})
