"""Finds the option that a part of a reply chooses."""

import re
from collections.abc import Sequence

from frism_jax.data.answers import canonical, is_math
from frism_jax.data.choices import LETTERS
from frism_jax.evaluate.answers.equivalence import is_same_value
from frism_jax.evaluate.answers.extraction import Candidate, declines, first_sentence, without_fonts
from frism_jax.evaluate.answers.numerals import in_digits
from frism_jax.evaluate.answers.option_reasoning import Options, concluded, without_rejected
from frism_jax.evaluate.answers.quantities import quantity
from frism_jax.evaluate.answers.sentence_answers import answering_sentence, yes_or_no
from frism_jax.evaluate.answers.vqa import normalise
from frism_jax.evaluate.answers.words import is_same_spelling

_LETTER = r"(?:(?i:option|choice) )?\(?[A-Z](?![\w'])\)?"
_BETWEEN_LETTERS = r"(?:(?:,? \(?(?:or|and|&)|,)(?: maybe| possibly| perhaps)? |,| ?/ ?)"
_SEVERAL_LETTERS = re.compile(
    rf"\W{{0,3}}(?:(?i:either|both) )?{_LETTER}"
    rf"(?:{_BETWEEN_LETTERS}{_LETTER}){{1,25}}"
    r"(?! ?=| (?:is|are|has|have|does|would)\b)"
)
_ALTERNATIVE = re.compile(r"\bor (?:maybe |possibly |perhaps )?(?:(?:option|choice) )?\(?([A-Z])(?:[).:]| \(|$)")
_WALK_THROUGH = re.compile(
    r"[^\n]*\n[-*• ]{0,2}(?:Option )?\(?B[.):]| is (?!correct|right|the )[\s\S]*\b[Oo]ption [B-Z]\b"
)
"""What follows the opening A of a reply that copies out the options, or goes through them."""
_BARE_LETTER = re.compile(r"\W{0,3}([A-Z])\W{0,3}")


def chosen_option(candidate: Candidate, choices: Sequence[str], lettered: bool, question: str) -> str | None:
    """Returns the letter of the chosen option, several letters for a hedge, or None.

    Args:
        lettered: Whether the model was shown the options under their letters.
        question: The sentence that asks the question.
    """
    options = {letter: canonical(choice) for letter, choice in zip(LETTERS, choices, strict=False)}
    text = without_fonts(first_sentence(candidate.text) if candidate.is_cut else candidate.text)
    bare = _BARE_LETTER.fullmatch(text)
    if lettered and bare and bare[1] in options:
        return bare[1]
    if spelled := _spelled_out(text, options):
        return spelled
    is_yes_or_no = {option.lower() for option in options.values()} == {"yes", "no"}
    word = yes_or_no(text, question) if is_yes_or_no else None
    text = without_rejected(text, options)
    opens_with_answer = _BARE_LETTER.fullmatch(text.partition("\n")[0])  # What follows then only explains it.
    if lettered and not opens_with_answer and (conclusion := concluded(text, options)):
        return conclusion
    if lettered and (letters := _letters(text, options, candidate.is_stated)):
        return " or ".join(letters)
    if word:
        return _spelled_out(word, options) or "A or B"
    if not lettered:
        return _first_named(text, options) or _equal_in_value(candidate, options, question)
    if named := _only_named(text, options):
        return named
    if len(_marked(text, options)) < 2 and (equal := _equal_in_value(candidate, options, question)):
        return equal
    sentence = None if candidate.is_stated else answering_sentence(text, question)
    return _only_named(sentence, options) if sentence else None


def _spelled_out(text: str, options: Options) -> str | None:
    """Returns the option that `text` is, preferring one in the same letter case."""
    exact = [letter for letter, option in options.items() if option == text != ""]
    alike = [letter for letter, option in options.items() if is_same_spelling(text.strip(" $"), option.strip(" .$"))]
    return next(iter(exact + alike), None)


def _letters(text: str, options: Options, is_stated: bool) -> list[str]:
    """Returns the letter that ends or opens `text`, or all the letters of a hedge there."""
    last_line = text.rpartition("\n")[2]
    ending = _BARE_LETTER.fullmatch(last_line)
    if ending and ending[1] in options:
        return [ending[1]]
    several = _SEVERAL_LETTERS.match(text) or _SEVERAL_LETTERS.fullmatch(last_line.rstrip("."))
    listed = [letter for letter in re.findall(r"\b[A-Z]\b", several[0] if several else "") if letter in options]
    if len(set(listed)) > 1:
        return sorted(set(listed))
    after = r"[.):\]*$,\n\\]|\s*$| is\b(?! not| wrong| incorrect)| \("
    after += r"| because| since| as\b| -| ?[\u4e00-\u9fff]" if is_stated else ""
    opening = re.match(rf"\W*(?:(?i:option|choice)\s+)?([A-Z](?={after})|[a-z](?=\)|\W*$))", text)
    if not opening or opening[1].upper() not in options:
        return []
    letter = opening[1].upper()
    if not is_stated and letter == "A" and _WALK_THROUGH.match(text, opening.end()):
        return []
    rest = first_sentence(text[opening.end() :].lstrip(".): "))
    alternatives = set(_ALTERNATIVE.findall(rest.removeprefix(options[letter]))) & set(options)
    return sorted({letter, *alternatives})


def _places(text: str, options: Options) -> dict[str, int]:
    """Returns where `text` names each option that it names, in the singular or the plural."""
    said = normalise(text)
    with_digits = in_digits(text)
    places = {}
    for letter, option in options.items():
        if re.search(r"\d", option):  # Normalising would drop its sign and brackets.
            pattern = rf"(?<![\w.\-{{/^√]){re.escape(option.rstrip('.'))}(?![\w\\/^}}√]|[.-]\d)"
            match = re.search(pattern, with_digits, re.IGNORECASE)
        else:
            match = re.search(rf"(?<!\S){re.escape(normalise(option))}s?(?!\S)", said) if normalise(option) else None
        if match:
            places[letter] = match.start()
    return places


def _named(text: str, options: Options) -> set[str]:
    """Returns the options that `text` names. "Red apple" does not also name "apple"."""
    named = {letter: normalise(options[letter]) for letter in _places(text, options)}
    return {letter for letter, name in named.items() if not any(name != it and name in it for it in named.values())}


def _marked(text: str, options: Options) -> set[str]:
    """Returns the letters that `text` mentions as options, as in "(B)", "option B" or "it is B or C"."""
    marked = set(re.findall(r"(?:\(|\b(?i:option|choice|is|it's) )([A-Z])\b(?! (?!or\b)[a-z]+ )", text))
    alternatives = set(_ALTERNATIVE.findall(text)) if marked else set()
    return (marked | alternatives) & set(options)


def _only_named(text: str, options: Options) -> str | None:
    """Returns the one option that `text` names, by its letter or else by its text."""
    named = _marked(text, options)
    if not named:
        # A reply that declines may mention options. It chooses only one such as "Cannot be determined".
        is_declining = declines(text)
        named = {letter for letter in _named(text, options) if not is_declining or declines(options[letter])}
    return named.pop() if len(named) == 1 else None


def _first_named(text: str, options: Options) -> str | None:
    """Returns the first option that `text` names, or all those that its first sentence hedges between."""
    sides = [_named(side, options) for side in first_sentence(text).split(" or ", 1)]
    hedged = _named(first_sentence(text), options)
    if len(sides) == 2 and all(sides) and len(hedged) > 1:
        return " or ".join(sorted(hedged))
    places = _places(text, options)
    return min(places, key=lambda letter: (places[letter], -len(options[letter])), default=None)


def _equal_in_value(candidate: Candidate, options: Options, question: str) -> str | None:
    """Returns the one option whose value the candidate gives in another spelling, such as 3.0 for 3."""
    numeric = {letter: option for letter, option in options.items() if is_math(option)}
    value = quantity(candidate, question) if numeric else None
    equal = [letter for letter, option in numeric.items() if value and is_same_value(value, option)]
    return equal[0] if len({options[letter] for letter in equal}) == 1 else None
