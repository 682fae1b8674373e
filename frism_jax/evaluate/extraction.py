"""Finds the answer in a reply. Nothing here sees the right answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from frism_jax.data.questions import LETTERS
from frism_jax.evaluate.vqa import normalise

NUMBER = r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_STATED = re.compile(r"\banswer[*\s]*(?:is\b[*\s]*:?|:)[*\s]*(.+?)(?:\.(?=\s|$)|\n|$)", re.IGNORECASE)


class Final(NamedTuple):
    text: str
    is_stated: bool
    """Whether the reply marks this as its answer. Otherwise it is all that follows the thinking."""
    is_cut: bool
    """Whether its end is missing, so that only its start can be an answer."""


def final_answer(reply: str, stopped: bool) -> Final | None:
    """None for an empty reply, and for one that is still thinking. The opening tag may have been in the prompt."""
    text = reply.rpartition("</think>")[2]
    if "<think>" in text:
        if not stopped:
            return None
        text = text.replace("<think>", "")
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text, stopped = tagged[-1], True
    stated = [match[1] for match in _STATED.finditer(text) if stopped or match.end() > match.end(1)]
    if answer := (_last_boxed(text) or next(reversed(stated), "")).strip(" *"):
        return Final(answer, True, False)
    return Final(text.strip(), False, not stopped) if text.replace("\\boxed{}", "").strip() else None


def _last_boxed(text: str) -> str:
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))[-8:]):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                if inside := text[box.end() : brace.start()].strip():
                    return re.sub(r"^\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}$", r"\1", inside)
                break
    return ""


def first_sentence(text: str) -> str:
    return re.split(r"[.!?](?:\s|$)|\n", text, maxsplit=1)[0]


def chosen(final: Final, choices: Sequence[str], lettered: bool) -> str | None:
    """A letter that opens the answer; or the option that it is; or the only one that it names.

    Where the model saw no letters, the first option that it names.
    """
    letters, text = LETTERS[: len(choices)], first_sentence(final.text) if final.is_cut else final.text
    opening = re.match(r"\W*(?:(?i:option|choice)\s+)?([A-Z](?=[.):\]*$,\n]|\s*$| is\b| \()|[a-z](?=\)|\W*$))", text)
    if lettered and opening and opening[1].upper() in letters:
        return opening[1].upper()
    said, options = f" {normalise(text)} ", {letter: normalise(c) for letter, c in zip(letters, choices, strict=True)}
    # Signs and brackets tell options apart, and normalising drops them.
    if same := [letter for letter, c in zip(letters, choices, strict=True) if c.lower() == text.strip(" .$").lower()]:
        return same[0]
    places = {letter: at for letter, own in options.items() if own and (at := said.find(f" {own} ")) >= 0}
    if not lettered:
        return min(places, key=lambda letter: (places[letter], -len(options[letter])), default=None)
    marked = set(re.findall(rf"(?:\(|\*\*|\b(?i:option|choice) )([{letters}])\b(?! [a-z]+ )", text))
    inside = {a for a in places for b in places if options[a] != options[b] and options[a] in options[b]}
    named = marked or set(places) - inside
    return named.pop() if len(named) == 1 else None


def yes_or_no(final: Final) -> str | None:
    """From the first sentence, as in POPE: a negation is no. POPE's script takes anything else for yes; we do not."""
    words = re.findall(r"[a-z']+", first_sentence(final.text).lower().replace("\u2019", "'"))
    if words[:1] == ["yes"]:
        return "yes"
    if any(word in ("no", "not") or word.endswith("n't") for word in words):
        return "no"
    return "yes" if "yes" in words or words[:2] in (["there", "is"], ["there", "are"]) else None


def quantity(final: Final) -> str | None:
    """What is stated; or a reply that is one formula; or its last formula or number, in digits or as a word."""
    if final.is_stated:
        return final.text
    if final.is_cut:
        return opening[0] if (opening := re.match(rf"{NUMBER}(?=\.?\n)", final.text)) else None
    text = final.text.rstrip(". ")
    if re.search(r"\d|\\", text) and not re.search(r"(?<![\\a-zA-Z])(?!pi\b)[a-zA-Z]{2}|\n|=", text):
        return text
    found = re.findall(rf"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]|\[[-\d\s.,]+\]|{NUMBER}", text, re.DOTALL)
    return next(reversed(found or re.findall(r"\b\d+\b", normalise(text))), None)
