"""Finds the answer in a reply. Nothing here sees the right answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from frism_jax.data.questions import LETTERS
from frism_jax.evaluate.vqa import normalise

NUMBER = r"(?<![\w.^])(?<!\^\{)-?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_DISPLAY = r"\$\$[^$]{1,400}\$\$|\\\[[\s\S]{1,400}?\\\]"
_FORMULA = rf"{_DISPLAY}|\$[^$]+\$|\\\([\s\S]{{1,400}}?\\\)|\[[-\d\s.,]+\]|{NUMBER}"
_FULL_STOP = r"(?<!\b[SM]t)(?<!\b[DM]r)(?<!\bMrs)(?<!\.[A-Z])\.(?=\s|$)"
_CUE = (
    r"\b(?:(?:answer|(?:correct|right) (?:option letter|option|choice|letter|one))[ \t]*"
    r"(?:(?:is|would be|should be|must be)\b[ \t]*:?|:)|final answer(?=[ \t]*\n)|I (?:pick|choose)\b)"
)
_STATED = re.compile(rf"(?i:{_CUE})(?!\s*\n1\. |\s*not\b)\s*({_DISPLAY}|\S.*?)(?:{_FULL_STOP}|\n|$)")
_DELIBERATING = re.compile(r"\W*(?:okay|alright|so|let me|let's|hmm|first|maybe|wait|(?:I|we) need)\b", re.IGNORECASE)
_DECLINING = re.compile(r"\W*I (?:(?:don't|do not) know|(?:can't|cannot) (?:tell|say)|am not sure)", re.IGNORECASE)
_PROSE = re.compile(r"(?:^|\s)(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[a-zA-Z]{2,}\b(?![({^])")


class Final(NamedTuple):
    text: str
    is_stated: bool
    """Whether the reply marks this as its answer. Otherwise it is all that follows the thinking."""
    is_cut: bool
    """Whether its end is missing, so that only its start can be an answer."""
    is_boxed: bool = False


def finals(reply: str, stopped: bool) -> list[Final]:
    """Where the answer may be, the likeliest first. Nowhere, if the reply is empty or is still thinking."""
    text = reply.rpartition("</think>")[2].replace("\u2212", "-").replace("\u2019", "'")
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", text)  # Bold, and not a power.
    if "<think>" in text:
        if not stopped:
            return []
        text = text.replace("<think>", "")
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text, stopped = tagged[-1], True
    if boxed := _last_boxed(text):
        return [Final(boxed, True, False, True)]
    stated = [match[1].strip() for match in _STATED.finditer(text) if stopped or match.end() > match.end(1)]
    found = [Final(answer, True, False) for answer in reversed(stated[-8:])]
    is_none = not text.replace("\\boxed{}", "").strip() or (not stopped and _DELIBERATING.match(text))
    return found if is_none else [*found, Final(text.strip(), False, not stopped)]


def _last_boxed(text: str) -> str:
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))[-8:]):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                if inside := text[box.end() : brace.start()].strip():
                    return _without_fonts(inside)
                break
    return ""


def _without_fonts(text: str) -> str:
    return re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r" \1", text).strip()


def first_sentence(text: str) -> str:
    return re.split(rf"{_FULL_STOP}|[!?](?:\s|$)|\n", text, maxsplit=1)[0]


def chosen(final: Final, choices: Sequence[str], lettered: bool) -> str | None:
    """A letter that ends or opens the answer; or the option that it is; or the only one that it names.

    Where the model saw no letters, the first option that it names.
    """
    letters, text = LETTERS[: len(choices)], first_sentence(final.text) if final.is_cut else final.text
    if lettered and (letter := _letter(_without_fonts(text), final.is_stated)) and letter in letters:
        return letter
    options = {letter: option for letter, option in zip(letters, choices, strict=True) if option}
    if same := [letter for letter, option in options.items() if option.lower() == text.strip(" .$").lower()]:
        return same[0]
    said = normalise(text)
    places = {letter: at for letter, option in options.items() if (at := _place(option, text, said)) >= 0}
    if not lettered:
        return min(places, key=lambda letter: (places[letter], -len(options[letter])), default=None)
    marked = set(re.findall(rf"(?:\(|\b(?i:option|choice|is) )([{letters}])\b(?! [a-z]+ )", text))
    plain = {letter: normalise(options[letter]) for letter in places}
    inside = {a for a in places for b in places if plain[a] != plain[b] and plain[a] in plain[b]}
    named = marked or set(places) - inside
    return named.pop() if len(named) == 1 else None


def _letter(text: str, is_stated: bool) -> str | None:
    if last := re.search(r"\n[^\w\n]*([A-Z])\W*$", text):
        return last[1]
    after = r"[.):\]*$,\n\\]|\s*$| is\b(?! not| wrong| incorrect)| \(" + r"| because| since| as\b| -" * is_stated
    opening = re.match(rf"\W*(?:(?i:option|choice)\s+)?([A-Z](?={after})|[a-z](?=\)|\W*$))", text)
    return opening[1].upper() if opening else None


def _place(option: str, text: str, said: str) -> int:
    """Where the option or its plural is named, or -1. `said` is the text normalised, which drops signs and brackets."""
    if not re.search(r"\d", option):
        found = re.search(rf"(?<!\S){re.escape(normalise(option))}s?(?!\S)", said) if normalise(option) else None
        return found.start() if found else -1
    text = re.sub(r"[a-zA-Z]+", lambda word: own if (own := normalise(word[0])).isdecimal() else word[0], text)
    found = re.search(rf"(?<![\w.\-{{/^]){re.escape(option.rstrip('.'))}(?![\w\\/^}}]|\.\d)", text, re.IGNORECASE)
    return found.start() if found else -1


def yes_or_no(final: Final) -> str | None:
    """From the first sentence, as in POPE: a negation is no. POPE's script takes anything else for yes; we do not."""
    words = [] if _DECLINING.match(final.text) else re.findall(r"[a-z']+", first_sentence(final.text).lower())
    if words[:1] == ["yes"]:
        return "yes"
    if any(word in ("no", "not") or word.endswith("n't") for word in words):
        return "no"
    return "yes" if "yes" in words or words[:2] in (["there", "is"], ["there", "are"]) else None


def quantity(final: Final) -> str | None:
    """A text that is one formula; or a stated answer's first formula or number, or a whole reply's last."""
    if final.is_cut:
        return opening[0] if (opening := re.match(rf"{NUMBER}(?=\.?\n)", final.text)) else None
    text = final.text.rstrip(". ")
    is_formula = not _PROSE.search(text) and (final.is_stated or not re.search(r"\n|=", text))
    if final.is_boxed or (is_formula and (final.is_stated or re.search(r"\d|\\", text))):
        return text
    if _DECLINING.match(text):
        return None
    found = [part for part in re.findall(_FORMULA, text) if re.search(r"\d|\\[a-z]", part)]
    found = found or re.findall(r"\b\d+\b", normalise(re.sub(r"(?i)\bnone of\b|\b(?:which|this|no) one\b", "", text)))
    if not found:
        return None
    return found[0] if final.is_stated and "=" not in text else found[-1]
