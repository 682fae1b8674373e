"""The errors for bad input, and helpers that word their messages."""

import difflib
import re
from collections.abc import Iterable, Sequence

USE_FULL_PRECISION = "Use the full-precision model that it was made from."
"""The fix that every refusal of a quantised model gives."""
_MAX_QUOTED_CHARACTERS = 300
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters but tab and newline, those that reverse the text's direction, and lone surrogates."""


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line exits with 2."""


class IncompatibleModels(InputError):
    """Models that are sound, but do not fit together."""


class BadMerge(InputError):
    """A merge that could be written, but is known to give a bad model. The recipe key `force` overrides it."""


class Terminated(KeyboardInterrupt):
    """The system asked the job to stop, and it did so in good order."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the word in `known` that is nearest to `word`, or all of them if none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def list_first(names: Sequence[str], limit: int = 3) -> str:
    """Returns the first few names and the number of the others, as in "a, b, c and 4 more"."""
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error message, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_QUOTED_CHARACTERS] if lines else type(error).__name__


def printable(text: str) -> str:
    r"""Returns `text` with the characters that a terminal would act on written out as escapes, such as `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)
