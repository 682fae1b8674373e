"""Compares tokenizers by their files, without loading them."""

import filecmp
from typing import NamedTuple

from conversion.errors import InputError
from conversion.files import read_json
from conversion.source import Source

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "added_tokens.json", "tokenizer_config.json")


class Clash(NamedTuple):
    """An id that means different things in two models. None is an id that a tokenizer does not use."""

    id: int
    first: str | None
    second: str | None


def token_clashes(first: Source, second: Source) -> list[Clash] | None:
    """None if the files do not tell."""

    def same(file: str) -> bool:
        a, b = first.folder / file, second.folder / file
        return a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)

    present = [file for file in _FILES if (first.folder / file).exists() or (second.folder / file).exists()]
    if all(map(same, present)) and any(file in present for file in _FILES[:3]):
        return []
    ours, theirs = _vocabulary(first), _vocabulary(second)
    if ours is None or theirs is None:
        if not same("tokenizer.model"):
            return None
        ours, theirs = _added(first), _added(second)
    return [Clash(id, ours.get(id), theirs.get(id)) for id in sorted(ours | theirs) if ours.get(id) != theirs.get(id)]


def share_of_tokens_in_common(first: Source, second: Source) -> float | None:
    """Of the ids that both tokenizers use, returns the share that mean the same. None if the files do not tell."""
    ours, theirs = _vocabulary(first) or {}, _vocabulary(second) or {}
    used_by_both = ours.keys() & theirs.keys()
    if not used_by_both:
        return None
    return sum(ours[id] == theirs[id] for id in used_by_both) / len(used_by_both)


def end_of_sequence_id(source: Source) -> int | None:
    """Returns the id of the tokenizer's `eos_token`, if its files name one among the added tokens or the vocabulary."""
    path = source.folder / "tokenizer_config.json"
    token = read_json(path).get("eos_token") if path.is_file() else None
    if isinstance(token, dict):
        token = token.get("content")
    if token is None:
        return None
    words = _added(source)
    if token not in words.values():
        words = _vocabulary(source) or {}
    return next((id for id, word in words.items() if word == token), None)


def thinking_tokens(source: Source) -> dict[int, str]:
    """The ids that open and close this model's thinking, if it has any."""
    return {id: word for id, word in (_vocabulary(source) or _added(source)).items() if word in ("<think>", "</think>")}


def added_ids(source: Source) -> set[int]:
    """Of the tokens that were added to the vocabulary, such as an image's marker."""
    listed = read_json(path).get("added_tokens") if (path := source.folder / "tokenizer.json").is_file() else None
    return {*_added(source), *(token.get("id", -1) for token in listed or () if isinstance(token, dict))}


def _vocabulary(source: Source) -> dict[int, str] | None:
    try:
        if (path := source.folder / "tokenizer.json").is_file():
            content = read_json(path)
            words = content["model"]["vocab"]
            pairs = words.items() if isinstance(words, dict) else ((w, id) for id, (w, _) in enumerate(words))
            added = {int(token["id"]): token["content"] for token in content.get("added_tokens") or ()}
        elif (path := source.folder / "vocab.json").is_file():
            pairs, added = read_json(path).items(), {}
        else:
            return None
        return {int(id): word for word, id in pairs} | _added(source) | added
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} holds no vocabulary that can be read. Restore the file.") from error


def _added(source: Source) -> dict[int, str]:
    added: dict[int, str] = {}
    try:
        if (path := source.folder / "added_tokens.json").is_file():
            added |= {int(id): word for word, id in read_json(path).items()}
        if (path := source.folder / "tokenizer_config.json").is_file():
            added |= {int(id): t["content"] for id, t in (read_json(path).get("added_tokens_decoder") or {}).items()}
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The added tokens in {path} cannot be read. Restore the file.") from error
    return added
