"""Removes what models and tools wrap a reply in: thinking, special tokens, answer tags, JSON and Markdown."""

import contextlib
import json
import re

_THINKING_OPENS = re.compile(r"<think(?:ing)?>|◁think▷|\[THINK\]")
_THINKING_CLOSES = re.compile(r"</think(?:ing)?>|◁/think▷|\[/THINK\]")
_SPECIAL_TOKEN = re.compile(r"</s>|<eos>|<end_of_\w{1,20}>|<[|\uff5c][\w▁]{1,30}[|\uff5c]>")
"""Other tools may leave the stop token in the replies that they save."""
_JSON_ANSWER = re.compile(r'[{,]\s*"(?:final[_ ])?answer"\s*:\s*("(?:[^"\\]|\\.)*"|[-+.\w]+)', re.IGNORECASE)
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")
"""The asterisks of a power, as in 2**3, are not matched."""
_EMPHASIS = re.compile(r"(?<![\w*)}\\])(\*|__?)(?=\S)([^*_\n]{1,200})(?<=\S)\1(?![\w*({\\])")
_CODE_MARK = re.compile(r"^```\w*$|`", re.MULTILINE)
_GSM8K_MARK = re.compile(r"#### (?=[-$]{0,2}\d[\d.,]*$)")
_HEADING_MARK = re.compile(r"^#{1,6} ", re.MULTILINE)


def after_thinking(reply: str) -> str:
    """Returns what follows the last tag that closes the thinking, or the whole reply if there is none."""
    return _THINKING_CLOSES.split(reply)[-1]


def ends_in_thinking(reply: str) -> bool:
    """Returns whether `reply` opens its thinking and never closes it."""
    return bool(_THINKING_OPENS.search(after_thinking(reply)))


def without_special_tokens(text: str) -> str:
    """Removes stop tokens and an unclosed thinking tag. GLM's tokens for a box become LaTeX's box."""
    text = text.replace("<|begin_of_box|>", "\\boxed{").replace("<|end_of_box|>", "}")
    return _SPECIAL_TOKEN.sub("", _THINKING_OPENS.sub("", text))


def enclosed_answer(text: str) -> str | None:
    """Returns what the last `<answer>` tags hold, or the "answer" of a JSON object that ends `text`."""
    before_closing_tag = text.rpartition("</answer>")[0]
    if "<answer>" in before_closing_tag:
        return before_closing_tag.rpartition("<answer>")[2]
    literals = _JSON_ANSWER.findall(text) if text.rstrip("` \n").endswith("}") else []
    if not literals:
        return None
    if literals[-1].startswith('"'):
        with contextlib.suppress(ValueError):  # Models often leave LaTeX's backslashes unescaped.
            return str(json.loads(literals[-1]))
    return str(literals[-1]).strip('"')


def without_markdown(text: str) -> str:
    """Removes the marks of bold type, italics, code and headings. GSM8K's closing `#### 42` becomes a statement."""
    text = _CODE_MARK.sub("", _BOLD.sub("", text))
    text = _EMPHASIS.sub(r"\2", text).strip()
    text = _GSM8K_MARK.sub("Answer: ", text)
    return _HEADING_MARK.sub("", text)
