"""Reads the fields of a row, whichever format it came from and whichever of the usual names they have."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from conversion.errors import InputError

QUESTION_FIELDS = ("question", "prompt", "query", "text")
"""The names that a question may have, in order of preference."""
IMAGE_PLACEHOLDER = "<image>"
"""How a LLaVA conversation marks the position of its image."""

_LIST_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[^\s'"\[\]{}(),:]+|\S""")
"""One token of a printed list: a quoted string, a bare word or number, or a punctuation mark."""


class Row(NamedTuple):
    """One row of data, as its source has it."""

    origin: str
    """Where the row is, for messages. An example is "data.jsonl, line 3"."""
    record: Any
    """The row's content. It is usually a dictionary, but has not been checked."""


class ParsedRow(NamedTuple):
    """A row that is known to be a dictionary."""

    origin: str
    record: dict[str, Any]
    """The row with its field names as they were written."""
    fields: dict[str, Any]
    """The row as `fields_of` returns it."""


def parse_rows(rows: Sequence[Row], split: str | None, data: str) -> list[ParsedRow]:
    """Returns the rows with their fields. If they have a field `split`, only those of the given split are returned.

    `data` names the source of the rows in messages.
    """
    parsed = [ParsedRow(origin, record, fields_of(origin, record)) for origin, record in rows]
    if not split or not any("split" in row.fields for row in parsed):
        return parsed
    for row in parsed:
        if "split" not in row.fields:
            raise InputError(f'{row.origin}: no "split", which other rows have. Add one, or leave out data_split.')
    selected = [row for row in parsed if row.fields["split"] == split]
    if not selected:
        raise InputError(f"No row of {data} has the split '{split}'. Check data_split.")
    return selected


def fields_of(origin: str, record: Any) -> dict[str, Any]:
    """Returns the record with lower-case names, and with None in place of NaN.

    The first two turns of a LLaVA conversation become the fields `question` and `answer`, unless the record has those.
    """
    if not isinstance(record, dict):
        raise InputError(f'{origin}: expected an object with "image" and "question".')
    fields = {str(name).strip().lower(): None if is_nan(value) else value for name, value in record.items()}
    first_exchange = dict(zip(("question", "answer"), dialogue_texts(fields), strict=False))
    return first_exchange | fields


def is_empty(value: Any) -> bool:
    """Returns whether a field has no content. Zero and False are content."""
    return value in (None, "", [])


def first_of(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Returns the value of the first of the named fields that is not empty, or None."""
    return next((fields[name] for name in names if not is_empty(fields.get(name))), None)


def is_nan(value: Any) -> bool:
    """Returns whether `value` is the floating-point NaN."""
    return isinstance(value, float) and math.isnan(value)


def as_text(value: Any) -> str:
    """Returns a field's value as text. A missing value is empty, and so is NaN, which is how pandas writes one."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or is_nan(value):
        return ""
    return str(value).strip()


def as_id(value: Any) -> str:
    """Returns an id as text. pandas writes 7 as 7.0 in a column that has a gap, and that is still 7."""
    return re.sub(r"^(\d+)\.0$", r"\1", as_text(value))


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, the items of a text that spells one in JSON, Python or NumPy, or else the value alone.

    >>> as_list("['sofa' 'couch']")
    ['sofa', 'couch']
    """
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        for parse in (json.loads, _parse_printed_list):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(value))
    return [value]


def _parse_printed_list(text: str) -> Any:
    """Parses a list as Python or NumPy prints it. Only literals are read, so no code is run.

    NumPy prints no commas. They are added first, because Python would join adjacent strings into one.
    """
    tokens = ["["]
    for token in _LIST_TOKEN.findall(text)[1:]:
        follows_item = tokens[-1][-1] not in "[{(,:"
        starts_item = token[0] not in "]}),:"
        if follows_item and starts_item:
            tokens.append(",")
        tokens.append(token)
    return ast.literal_eval("".join(tokens))


def without_image_placeholder(text: str) -> str:
    """Returns the text of a conversation's turn without `<image>`. The chat template places the images."""
    return text.replace(IMAGE_PLACEHOLDER, "").strip()


def dialogue_texts(fields: Mapping[str, Any]) -> list[Any]:
    """Returns the alternating questions and answers of a LLaVA conversation, or an empty list for any other row."""
    values = [turn.get("value") for turn in _conversation_turns(fields) if turn.get("from") != "system"]
    return [without_image_placeholder(value) if isinstance(value, str) else value for value in values]


def system_prompt(origin: str, fields: Mapping[str, Any]) -> str | None:
    """Returns a conversation's system turn or, as in ShareGPT's format, the field `system` beside the conversation."""
    turns = _conversation_turns(fields)
    if not turns:
        return None
    if any(turn.get("from") == "system" for turn in turns[1:]):
        raise InputError(f"{origin}: a system turn stands inside the conversation. Make it the first turn.")
    text = turns[0].get("value") if turns[0].get("from") == "system" else fields.get("system")
    if text is None:
        return None
    if not isinstance(text, str):
        raise InputError(f"{origin}: the system turn is not text. Mend it.")
    return text.strip() or None


def _conversation_turns(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the turns in the field `conversations`, each like {"from": "human", "value": "..."}."""
    turns = fields.get("conversations")
    if not isinstance(turns, list):
        return []
    return [turn for turn in turns if isinstance(turn, dict)]
