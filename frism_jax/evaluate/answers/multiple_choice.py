"""Finds the option that a span of a reply chooses."""

import re
from collections.abc import Sequence

from frism_jax.data.answers import is_math, normalize_unicode
from frism_jax.data.choices import LETTERS
from frism_jax.evaluate.answers.equivalence import is_same_value
from frism_jax.evaluate.answers.extraction import AnswerSpan
from frism_jax.evaluate.answers.latex import remove_fonts
from frism_jax.evaluate.answers.numerals import words_to_digits
from frism_jax.evaluate.answers.option_reasoning import Options, concluded_option, remove_rejected_options
from frism_jax.evaluate.answers.quantities import read_quantity
from frism_jax.evaluate.answers.sentence_answers import read_yes_or_no, restating_sentence
from frism_jax.evaluate.answers.sentences import declines, first_sentence
from frism_jax.evaluate.answers.vqa import normalise
from frism_jax.evaluate.answers.words import is_same_spelling

_BARE_LETTER = re.compile(r"\W{0,3}(?P<letter>[A-Z])\W{0,3}")
"""Matches "B" and "(B)."."""
_SINGLE_CAPITAL = re.compile(r"\b[A-Z]\b")
"""Matches the "A" and the "B" of "Either A or B"."""
_LETTER = r"(?:(?i:option|choice) )?\(?[A-Z](?![\w'])\)?"
"""Matches "B" and "option (B)"."""
_BETWEEN_LETTERS = r"(?:(?:,? \(?(?:or|and|&)|,)(?: maybe| possibly| perhaps)? |,| ?/ ?)"
"""Matches what separates the letters of "A, B", "A/B" and "A or maybe B"."""
_SEVERAL_LETTERS = re.compile(
    rf"\W{{0,3}}(?:(?i:either|both) )?{_LETTER}"
    rf"(?:{_BETWEEN_LETTERS}{_LETTER}){{1,25}}"
    r"(?! ?=| (?:is|are|has|have|does|would)\b)"
)
"""Matches "Either A or B" and "A, B or C", but not the start of "B, A is wrong"."""
_ALTERNATIVE_LETTER = re.compile(r"\bor (?:maybe |possibly |perhaps )?(?:(?:option|choice) )?\(?([A-Z])(?:[).:]| \(|$)")
"""Matches the "or B." of "A. apple or B. pear", and captures the letter."""
_MENTIONED_LETTER = re.compile(r"(?:\(|\b(?i:option|choice|is|it's) )([A-Z])\b(?! (?!or\b)[a-z]+ )")
"""Matches "(B", "option B" and "is B", but nothing in "it is A big one", and captures the letter."""
_GOES_THROUGH_OPTIONS = re.compile(
    r"[^\n]*\n[-*• ]{0,2}(?:Option )?\(?B[.):]| is (?!correct|right|the )[\s\S]*\b[Oo]ption [B-Z]\b"
)
"""Matches what follows the A of "A. apple" with "B." on the next line, or of "Option A is red. Option B"."""
_DIGIT = re.compile(r"\d")
"""Matches the "3" of "3 cm"."""

_AFTER_LETTER = r"[.):\]*$,\n\\]|\s*$| is\b(?! not| wrong| incorrect)| \("
"""Matches what follows the letter in "A.", "A is correct" and "A (apple)", but not in "A pear"."""
_AFTER_STATED_LETTER = rf"{_AFTER_LETTER}| because| since| as\b| -| ?[\u4e00-\u9fff]"
"""Also matches what follows it in "A because". After "The answer is", a capital A is seldom the article."""


def _opening_letter_pattern(after_letter: str) -> re.Pattern[str]:
    """Returns a pattern for the start of "B. pear", "Option B is correct" and "(b) pear"."""
    return re.compile(rf"\W*(?:(?i:option|choice)\s+)?(?P<letter>[A-Z](?={after_letter})|[a-z](?=\)|\W*$))")


_OPENING_LETTER = _opening_letter_pattern(_AFTER_LETTER)
_OPENING_LETTER_OF_STATEMENT = _opening_letter_pattern(_AFTER_STATED_LETTER)


def read_chosen_option(span: AnswerSpan, choices: Sequence[str], lettered: bool, question: str) -> str | None:
    """Returns the letter of the option that `span` chooses, several letters such as "A or B" for a hedge, or None.

    Args:
        span: The part of the reply to read.
        choices: The options' texts, in the order of their letters.
        lettered: Whether the model was shown the options under their letters. If not, only their texts count.
        question: The sentence that asks the question.
    """
    options = {letter: normalize_unicode(choice) for letter, choice in zip(LETTERS, choices, strict=False)}
    text = remove_fonts(first_sentence(span.text) if span.is_truncated else span.text)

    # The whole span may be a letter, or an option's text.
    letter = _bare_letter(text, options) if lettered else None
    if letter is None:
        letter = _option_with_text(text, options)
    if letter is not None:
        return letter

    # Yes and no are read first, because removing the rejected options would remove the negations too.
    is_yes_or_no_question = {option.lower() for option in options.values()} == {"yes", "no"}
    yes_or_no = read_yes_or_no(text, question) if is_yes_or_no_question else None
    text = remove_rejected_options(text, options)

    if lettered:
        letter = _choice_by_letter(text, options, span.is_stated)
        if letter is not None:
            return letter
    if yes_or_no is not None:
        letter = _option_with_text(yes_or_no, options)
        return "A or B" if letter is None else letter  # Only the hedge "yes or no" is neither option.
    if lettered:
        return _choice_by_mention(text, span, options, question)
    letter = _first_named_option(text, options)
    if letter is not None:
        return letter
    return _option_with_value(span, options, question)


def _bare_letter(text: str, options: Options) -> str | None:
    """Returns the option's letter if `text` holds nothing else."""
    match = _BARE_LETTER.fullmatch(text)
    return match["letter"] if match and match["letter"] in options else None


def _option_with_text(text: str, options: Options) -> str | None:
    """Returns the letter of the option that `text` spells, preferring one in the same letter case."""
    for letter, option in options.items():
        if option and option == text:
            return letter
    for letter, option in options.items():
        if is_same_spelling(text.strip(" $"), option.strip(" .$")):
            return letter
    return None


def _choice_by_letter(text: str, options: Options, is_stated: bool) -> str | None:
    """Returns the letter that `text` concludes on, ends with or opens with, or all the letters of a hedge there."""
    first_line = text.partition("\n")[0]
    if not _BARE_LETTER.fullmatch(first_line):  # What follows a letter on the first line only explains it.
        conclusion = concluded_option(text, options)
        if conclusion is not None:
            return conclusion

    last_line = text.rpartition("\n")[2]
    closing_letter = _bare_letter(last_line, options)
    if closing_letter is not None:
        return closing_letter

    hedge = _SEVERAL_LETTERS.match(text)
    if hedge is None:
        hedge = _SEVERAL_LETTERS.fullmatch(last_line.rstrip("."))
    if hedge is not None:
        letters = set(_SINGLE_CAPITAL.findall(hedge[0])) & set(options)
        if len(letters) > 1:
            return _as_hedge(letters)
    return _opening_letter(text, options, is_stated)


def _opening_letter(text: str, options: Options, is_stated: bool) -> str | None:
    """Returns the letter that opens `text`, with any alternatives that its sentence offers."""
    pattern = _OPENING_LETTER_OF_STATEMENT if is_stated else _OPENING_LETTER
    opening = pattern.match(text)
    if opening is None:
        return None
    letter = opening["letter"].upper()
    if letter not in options:
        return None
    if not is_stated and letter == "A" and _GOES_THROUGH_OPTIONS.match(text, opening.end()):
        return None
    rest_of_sentence = first_sentence(text[opening.end() :].lstrip(".): "))
    after_option = rest_of_sentence.removeprefix(options[letter])  # The option's text may be "A or B".
    alternatives = set(_ALTERNATIVE_LETTER.findall(after_option)) & set(options)
    return _as_hedge({letter, *alternatives})


def _as_hedge(letters: set[str]) -> str:
    return " or ".join(sorted(letters))


def _choice_by_mention(text: str, span: AnswerSpan, options: Options, question: str) -> str | None:
    """Returns the one option that `text` mentions or gives the value of, or that a restatement of `question` does."""
    letter = _only_mentioned_option(text, options)
    if letter is None and len(_mentioned_letters(text, options)) < 2:
        letter = _option_with_value(span, options, question)
    if letter is None and not span.is_stated:
        sentence = restating_sentence(text, question)
        if sentence is not None:
            letter = _only_mentioned_option(sentence, options)
    return letter


def _only_mentioned_option(text: str, options: Options) -> str | None:
    """Returns the one option that `text` mentions, by its letter or else by its text."""
    letters = _mentioned_letters(text, options)
    if not letters:
        letters = _named_options(text, options)
        if declines(text):
            # A reply that declines may mention options. It chooses only one such as "Cannot be determined".
            letters = {letter for letter in letters if declines(options[letter])}
    return letters.pop() if len(letters) == 1 else None


def _mentioned_letters(text: str, options: Options) -> set[str]:
    """Returns the letters that `text` mentions as options, as in "(B)", "option B" or "it is B or C"."""
    letters = set(_MENTIONED_LETTER.findall(text))
    if letters:
        letters.update(_ALTERNATIVE_LETTER.findall(text))
    return letters & set(options)


def _option_positions(text: str, options: Options) -> dict[str, int]:
    """Returns, by letter, where `text` first names each option that it names, in the singular or the plural."""
    normalised_text = normalise(text)
    text_with_digits = words_to_digits(text)
    positions = {}
    for letter, option in options.items():
        match = None
        if _DIGIT.search(option):  # Normalising would drop a number's sign and brackets.
            # For the option "3", this matches in "It is 3.", but not in "3.5", "-3" or "√3".
            whole_number = rf"(?<![\w.\-{{/^√]){re.escape(option.rstrip('.'))}(?![\w\\/^}}√]|[.-]\d)"
            match = re.search(whole_number, text_with_digits, re.IGNORECASE)
        elif normalise(option):
            # For the option "pear", this matches "pear" and "pears", but nothing in "appear".
            whole_words = rf"(?<!\S){re.escape(normalise(option))}s?(?!\S)"
            match = re.search(whole_words, normalised_text)
        if match:
            positions[letter] = match.start()
    return positions


def _named_options(text: str, options: Options) -> set[str]:
    """Returns the letters of the options whose text is in `text`. "Red apple" does not also name "apple"."""
    names = {letter: normalise(options[letter]) for letter in _option_positions(text, options)}

    def is_part_of_another(name: str) -> bool:
        return any(name != other and name in other for other in names.values())

    return {letter for letter, name in names.items() if not is_part_of_another(name)}


def _first_named_option(text: str, options: Options) -> str | None:
    """Returns the first option that `text` names, or all those that its first sentence hedges between."""
    sentence = first_sentence(text)
    before_or, _, after_or = sentence.partition(" or ")
    named_in_sentence = _named_options(sentence, options)
    if len(named_in_sentence) > 1 and _named_options(before_or, options) and _named_options(after_or, options):
        return _as_hedge(named_in_sentence)
    positions = _option_positions(text, options)
    # Of two options that start at the same position, such as "red" and "red apple", the longer is meant.
    return min(positions, key=lambda letter: (positions[letter], -len(options[letter])), default=None)


def _option_with_value(span: AnswerSpan, options: Options, question: str) -> str | None:
    """Returns the one option whose value the span gives in another spelling, such as 3.0 for 3."""
    numeric_options = {letter: option for letter, option in options.items() if is_math(option)}
    if not numeric_options:
        return None
    value = read_quantity(span, question)
    if not value:
        return None
    letters = [letter for letter, option in numeric_options.items() if is_same_value(value, option)]
    distinct_texts = {options[letter] for letter in letters}  # A benchmark may list one option twice.
    return letters[0] if len(distinct_texts) == 1 else None
