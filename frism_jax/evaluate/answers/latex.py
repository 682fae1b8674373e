"""Reads the LaTeX in a reply: finds its boxes, and brings formulas to one spelling."""

import re
from typing import NamedTuple

from frism_jax.data.answers import normalize_unicode

DISPLAY_MATH = r"\$\$[^$]{1,400}\$\$|\\\[[\s\S]{1,400}?\\\]"
r"""Matches `$$x + 1$$` and `\[x + 1\]`."""

_FONT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm) ?\{([^{}]*)\}")
r"""Matches `\text{cm}` and `\mathbf{B}`, and captures the argument."""
_SPACES = re.compile(" +")
"""Matches the spaces of `4  cm`."""
_BOX_OPENS = re.compile(r"\\(?:boxed|fbox|framebox) ?\{")
r"""Matches `\boxed{`."""
_BRACE = re.compile(r"(?<!\\)[{}]")
r"""Matches `{` and `}`, but not the escaped `\{`."""
_BETWEEN_BOXES = re.compile(
    r"[\s$,()\\]*(?:text\{ ?)?(?P<conjunction>or|and|,)(?: maybe| possibly| perhaps)?[\s$,()}\\]*"
)
r"""Matches the `$ or $` of `$\boxed{31}$ or $\boxed{32}$`."""
_ALTERNATIVE_AFTER_BOX = re.compile(r"[$\\),( ]{0,6}or (?:maybe |possibly )?(?P<value>\$?-?[\d.]*\d|\(?[A-Z]\b)")
r"""Matches the ` or 32` of `\boxed{31} or 32`."""

_MAX_FONT_NESTING = 3
_MAX_BOXES = 8
"""Only this many of a reply's last boxes are read, which bounds the work on a reply that loops."""
_MAX_GAP_BETWEEN_BOXES = 29

_REWRITES = {
    # `$x$`, `\(x\)` and `\left(x\right)` lose their delimiters.
    "delimiter": (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)\b|\\!", ""),
    "tilde of a range": (r"(?<=\d) ?~ ?(?=\d)", "-"),  # 10~20
    "spacing command": (r"\\[,;: ]|~|\\q?quad\b", " "),  # 36\,cm
    "degree sign": (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree", "°"),  # 60^\circ
    "percent sign": (r"\\%", "%"),  # 25\%
    "ohm": (r"\\Omega$", "Ω"),  # 4 \Omega
    "comma in braces": (r"\{,\}", ","),  # 1{,}000
    "sized fraction": (r"\\[dt]frac", r"\\frac"),  # \dfrac{1}{2}
    "approximately": (r"\\approx\b", "≈"),  # \approx 7.07
    "pi": (r"π|(?<![\\a-z])pi\b", r"\\pi "),  # 2pi
    "root of a number or a letter": (r"√(\d+|[a-z])", r"\\sqrt{\1}"),  # √3
    "root of parentheses": (r"(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),  # sqrt(x + 1)
    "other root": ("√", r"\\sqrt"),  # √{3}
    "white space": (r"\s+", " "),  # A line break.
}
"""The patterns that `normalise_formula` replaces, in this order, and their replacements."""


class Box(NamedTuple):
    r"""A `\boxed{...}`, which is `text[start:end]`."""

    start: int
    end: int
    content: str


def remove_fonts(text: str) -> str:
    r"""Unwraps LaTeX's font commands, such as `\text{...}` and `\mbox{...}`."""
    for _ in range(_MAX_FONT_NESTING):
        text = _FONT_COMMAND.sub(r" \1", text)
    return _SPACES.sub(" ", text).strip()


def normalise_formula(text: str) -> str:
    r"""Returns `text` as LaTeX without delimiters, fonts, spacing commands and a closing full stop.

    >>> print(normalise_formula(r"$\dfrac{√3}{2}\,\text{cm}$."))
    \frac{\sqrt{3}}{2} cm
    """
    text = remove_fonts(normalize_unicode(text))
    for pattern, replacement in _REWRITES.values():
        text = re.sub(pattern, replacement, text)
    return text.strip().removesuffix(".").strip()


def last_box(text: str) -> Box | None:
    r"""Returns the last box that has content, or None. The parts of a hedge are returned as one box.

    >>> last_box(r"\boxed{31} or \boxed{32}").content
    '31 or 32'
    """
    boxes = []
    for opening in list(_BOX_OPENS.finditer(text))[-_MAX_BOXES:]:
        box = _read_box(text, opening)
        if box is not None:
            boxes.append(box)
    if not boxes:
        return None

    last = boxes.pop()
    for earlier in reversed(boxes):
        gap = text[earlier.end : last.start]
        separator = _BETWEEN_BOXES.fullmatch(gap) if len(gap) <= _MAX_GAP_BETWEEN_BOXES else None
        if separator is None:
            break
        if earlier.content != last.content:
            last = Box(earlier.start, last.end, f"{earlier.content} {separator['conjunction']} {last.content}")

    alternative = _ALTERNATIVE_AFTER_BOX.match(text, last.end)
    if alternative:
        return last._replace(content=f"{last.content} or {alternative['value']}")
    return last


def _read_box(text: str, opening: re.Match[str]) -> Box | None:
    """Returns the box that starts at `opening`, or None if it is empty or never closed."""
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            content = remove_fonts(text[opening.end() : brace.start()])
            return Box(opening.start(), brace.end(), content) if content else None
    return None
