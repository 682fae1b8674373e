"""Finds the parts of a reply that may hold its answer. Nothing here sees the right answer.

Replies can be long and repetitive, so every pattern here takes time in proportion to the length of its input.
"""

import re
from typing import NamedTuple

from frism_jax.data.answers import canonical
from frism_jax.evaluate.answers import markup

DISPLAY_MATH = r"\$\$[^$]{1,400}\$\$|\\\[[\s\S]{1,400}?\\\]"
_FULL_STOP = r"(?<!\b[SM]t)(?<!\b[DM]r)(?<!\bMrs)(?<!\.[A-Z])\.(?=\s|$)"
_FULL_STOP += r"(?!(?<=\b[A-Z]\.)[^.\n]{1,80} or [A-Z]\.)"  # "A. red or B. blue" is one hedge.
_SENTENCE_END = re.compile(rf"{_FULL_STOP}|[!?](?:\s|$)|\n")
_CUE = re.compile(
    r"\b(?:(?:answer|(?:correct|right|best) (?:option letter|option|choice|letter|one))"
    r"(?: to (?:the|this|your) question)? ?(?:(?:is|(?:would|should|must|seems to|appears to) be)\b"
    r"(?:,? (?:therefore|thus|then|hence|(?:most )?likely|probably|clearly)\b,?)? ?:?|:)"
    r"|final answer(?=\n)|I (?:pick|choose)\b)"
    r"|(?:答案|正确选项)(?:应该?)?(?:[是为] ?:?| ?:)(?:选项)?|故选:?",
    re.IGNORECASE,
)
_STATEMENT = re.compile(rf"(?!\n1\. |\s*not\b|\s*Step 1[:.])\s*({DISPLAY_MATH}|\S.*?)(?:{_FULL_STOP}|\n|$)")
_COUNTERFACTUAL = re.compile(r"\b(?:if\b.{0,100}\b(?:were|was|had)|otherwise)\b", re.IGNORECASE)
_ANNOUNCEMENT = re.compile(r"\b(?:to|let's) (?:find|get|work out|calculate|determine) the answer:$", re.IGNORECASE)
_EMPHATIC_CUE = re.compile(r"(?:(?i:final answer)|Answer|答案)(?: is)?\W{0,3}$")
_OPENS_WITH_VALUE = re.compile(r"[-$€£(\[]*(?:\d|\\|[A-Z]\b(?! [a-z])|[A-Z] (?:because|since|or)\b)")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox) ?\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_BETWEEN_BOXES = re.compile(r"[\s$,()\\]*(?:text\{ ?)?(or|and|,)(?: maybe| possibly| perhaps)?[\s$,()}\\]*")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm) ?\{([^{}]*)\}")
_DELIBERATING = re.compile(r"\W*(?:okay|alright|so|let me|let's|hmm|first|maybe|wait|(?:I|we) need)\b", re.IGNORECASE)
_DECLINING = re.compile(
    r"\bI (?:(?:don't|do not) know|(?:can't|cannot) (?:tell|say|help|assist|process|view|be (?:sure|certain)))"
    r"|(?:\bI can't|\bI cannot|unable to|not able to) see\b(?! (?:an?|any) (?!image|picture|photo))"
    r"|(?:^|\bI am |\bI'm )(?:not (?:\w+ )?(?:sure|certain)|unsure)\b|\bno (?:idea|clue|way to (?:tell|know))\b"
    r"|\bit(?: is|'s) (?:not clear|unclear)\b"
    r"|(?:not|n't) (?:\w+ )?(?:enough|sufficient) (?:\w+ )?(?:information|context)"
    r"|(?:cannot|can't|(?:unable|not able|impossible|not possible) to) (?:\w+ )?(?:determine|answer|tell|say|view)"
    r"|(?:cannot|can't) be (?:determined|answered)|(?:not|n't) (?:provide|give|contain) (?:\w+ ){0,2}information"
    r"|\b(?:question|problem|text) (?:does not (?:provide|specify)|is (?:not clear|unclear|incomplete|not valid))",
    re.IGNORECASE,
)
_LONGEST_CLAUSE = 200
_MOST_CANDIDATES = 8
"""Only so many of a reply's last boxes, and of its last statements, are looked at."""


class Candidate(NamedTuple):
    """A part of a reply that may be its answer."""

    text: str
    is_stated: bool
    """Whether the reply marks this as its answer. Otherwise it is all that follows the thinking."""
    is_cut: bool = False
    """Whether its end is missing, so that only its start can be an answer."""
    is_boxed: bool = False


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def candidates(reply: str, stopped: bool) -> list[Candidate]:
    """Returns where the answer may be, the likeliest first. A reply that is empty or still thinking has none.

    Boxes and statements such as "The answer is" come first, and of those the later before the earlier.
    """
    if not stopped and markup.ends_in_thinking(reply):
        return []
    text = markup.without_special_tokens(markup.after_thinking(reply))
    if (enclosed := markup.enclosed_answer(text)) is not None:
        text, stopped = enclosed, True
    text = markup.without_markdown(canonical(text))
    text = re.sub(r"\.\sOr\b,?", " or", text)  # "It is 31. Or 32." is one hedge.

    box = _last_box(text)
    if box:
        after = text[box.end :].strip()
        later = _statements(after, stopped, follows_box=True)
        earlier = _statements(text[: box.start], stopped=False)
        rest = [Candidate(after, is_stated=False)] if after and stopped else []
        return [*later, Candidate(box.content, is_stated=True, is_boxed=True), *earlier, *rest]
    statements = _statements(text, stopped)
    is_empty = not text.replace("\\boxed{}", "").strip()
    if is_empty or (not stopped and _DELIBERATING.match(text)):
        return statements
    return [*statements, Candidate(text, is_stated=False, is_cut=not stopped)]


def _statements(text: str, stopped: bool, follows_box: bool = False) -> list[Candidate]:
    """Returns what follows each "The answer is", last first. Unless the text `stopped`, a statement must have ended."""
    found = []
    for cue in reversed(list(_CUE.finditer(text))[-_MOST_CANDIDATES:]):
        match = _STATEMENT.match(text, cue.end())
        is_finished = match and (stopped or match.end() > match.end(1))
        if not match or not is_finished or _is_counterfactual(text, cue):
            continue
        announces_steps = _ANNOUNCEMENT.search(text, max(0, cue.start() - _LONGEST_CLAUSE), cue.end())
        if announces_steps and match.end() < len(text) and not _OPENS_WITH_VALUE.match(match[1]):
            continue
        if not (follows_box and _is_remark(text, cue, match[1])):
            found.append(Candidate(match[1].strip(), is_stated=True))
    return found


def _is_counterfactual(text: str, cue: re.Match[str]) -> bool:
    """Returns whether a statement is about another question, as "if it were red, the answer would be A" is."""
    before = _SENTENCE_END.split(text[max(0, cue.start() - _LONGEST_CLAUSE) : cue.start()])[-1]
    after = first_sentence(text[cue.end() : cue.end() + _LONGEST_CLAUSE])
    return "would" in cue[0] and bool(_COUNTERFACTUAL.search(f"{before} {after}"))


def _is_remark(text: str, cue: re.Match[str], statement: str) -> bool:
    """Returns whether a statement only comments on an answer, as "the answer is clear" and "check the answer:" do."""
    if _EMPHATIC_CUE.search(text, max(0, cue.start() - len("final ")), cue.end()):
        return False
    return cue[0] == "answer:" or not _OPENS_WITH_VALUE.match(statement)


def _last_box(text: str) -> _Box | None:
    """Returns the last box that has content. Boxes that only "or", "and" or a comma separates are one answer."""
    openings = list(_BOX.finditer(text))[-_MOST_CANDIDATES:]
    boxes = [box for opening in openings if (box := _box_at(text, opening))]
    if not boxes:
        return None
    last = boxes.pop()
    for box in reversed(boxes):
        between = text[box.end : last.start]
        joint = _BETWEEN_BOXES.fullmatch(between) if len(between) < 30 else None
        if not joint:
            break
        if box.content != last.content:
            last = _Box(box.start, last.end, f"{box.content} {joint[1]} {last.content}")
    alternative = re.match(r"[$\\),( ]{0,6}or (?:maybe |possibly )?(\$?-?[\d.]*\d|\(?[A-Z]\b)", text[last.end :])
    return last._replace(content=f"{last.content} or {alternative[1]}") if alternative else last


def _box_at(text: str, opening: re.Match[str]) -> _Box | None:
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            content = without_fonts(text[opening.end() : brace.start()])
            return _Box(opening.start(), brace.end(), content) if content else None
    return None


def without_fonts(text: str) -> str:
    r"""Unwraps LaTeX's font commands, such as `\text{...}` and `\mbox{...}`."""
    for _ in range(3):  # They may be nested.
        text = _FONT.sub(r" \1", text)
    return re.sub(" +", " ", text).strip()


def sentences(text: str) -> list[str]:
    """Returns the sentences and lines of `text`, without their closing marks."""
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def first_sentence(text: str) -> str:
    """Returns `text` up to the end of its first sentence or line."""
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def declines(text: str) -> bool:
    """Returns whether `text` opens by saying that the question cannot be answered."""
    return bool(_DECLINING.search(first_sentence(text)))
