"""A merged model thinks in its donor's token ids, which the VLM's tokenizer may spell otherwise or not at all."""

from collections.abc import Iterable

from conversion.errors import InputError
from conversion.record import RECORD_FILE, read_record
from conversion.source import Source, locate
from conversion.tokens import thinking_tokens
from frism_jax import progress


def tags_of_donors(donors: Iterable[str]) -> dict[int, str]:
    """Returns the thinking tags of the named models, by token id."""
    tags: dict[int, str] = {}
    for donor in donors:
        try:
            tags |= thinking_tokens(locate(donor, adapters=True))
        except InputError:
            progress.warn(f"The donor {donor} is not at hand. If its thinking ends with a token, set think_end to it.")
    return tags


def tags_merged_into(source: Source) -> dict[int, str]:
    """Returns the thinking tags that earlier merges brought into a model, by token id."""
    tags: dict[int, str] = {}
    for home in source.homes:
        record = read_record(home) if (home / RECORD_FILE).is_file() else {}
        stored = record.get("thinking_tokens")
        if isinstance(stored, dict):
            tags |= {int(token_id): str(tag) for token_id, tag in stored.items() if token_id.isdecimal()}
        elif record.get("command") == "merge":  # A record in format 1 only names its donors.
            tags |= tags_of_donors(record["recipe"]["donor"])
    return tags


def tags_to_record(models: Iterable[Source]) -> dict[str, str]:
    """Returns the record's `thinking_tokens` for a model that is made from `models`."""
    tags: dict[int, str] = {}
    for source in models:
        try:
            tags |= tags_merged_into(source) | thinking_tokens(source)
        except InputError:  # A merge needs no tokenizer of the donor's, so a damaged one does not stop it.
            progress.warn(f"The tokens of {source.name} cannot be read. If it thinks, set think_end when you score.")
    return {str(token_id): tag for token_id, tag in tags.items()}
