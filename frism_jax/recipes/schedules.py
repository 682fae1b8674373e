"""Recipe values that vary over a model: numbers by depth or by tensor name, and ranges of indices.

A schedule gives each tensor a number. It has one of the three forms that mergekit's parameters have:

- a number, which holds for every tensor;
- a gradient, such as `[0, 1, 0]`: numbers spread evenly from the first layer to the last, and interpolated linearly;
- a list of `{filter, value}` rules. The first rule whose filter is part of the tensor's name applies, and its value
  is a number or a gradient.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from conversion.errors import InputError

Gradient = float | tuple[float, ...]
Rule = dict[str, Any]
Schedule = Gradient | tuple[Rule, ...]

MATCH_ALL = "*"
"""The filter of a rule that applies to every tensor."""

_NO_FILTER = (None, "", "~", "null")
_RANGE = re.compile(r"(?P<first>\d{1,9})(?:\s*(?P<dash>-)\s*(?P<last>\d{1,9})?)?", re.ASCII)


def is_list_of_rules(value: Any) -> bool:
    """Returns whether a raw recipe value is meant as a list of rules. The rules themselves are not checked."""
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def parse_schedule(key: str, value: Any, parse_number: Callable[[Any], float]) -> Schedule:
    """Returns the schedule that the raw value of the recipe key `key` spells. `parse_number` converts each number."""
    if hasattr(value, "tolist"):  # A NumPy or JAX array.
        value = value.tolist()
    if is_list_of_rules(value):
        return tuple(_parse_rule(key, rule, parse_number) for rule in value)
    return _parse_gradient(key, value, parse_number)


def _parse_gradient(key: str, value: Any, parse_number: Callable[[Any], float]) -> Gradient:
    if not isinstance(value, list | tuple):
        return parse_number(value)
    if not value:
        raise InputError(f"{key} is an empty list. Give a number.")
    return tuple(map(parse_number, value))


def _parse_rule(key: str, rule: Any, parse_number: Callable[[Any], float]) -> Rule:
    if not isinstance(rule, Mapping) or "value" not in rule or not isinstance(rule.get("filter") or "", str):
        raise InputError(f"Each rule of {key} needs a 'value', and may have a 'filter' that is text.")
    for name in rule:
        if name not in ("filter", "value"):
            raise InputError(f"A rule of {key} has the key '{name}'. It takes only 'filter' and 'value'.")
    name_filter = MATCH_ALL if rule.get("filter") in _NO_FILTER else rule["filter"]
    return {"filter": name_filter, "value": _parse_gradient(key, rule["value"], parse_number)}


def as_rules(schedule: Any) -> tuple[Rule, ...]:
    """Returns a schedule of any form as rules. A number or a gradient becomes one rule that matches every tensor."""
    if isinstance(schedule, tuple) and isinstance(schedule[0], dict):
        return schedule
    return ({"filter": MATCH_ALL, "value": schedule},)


def value_at(key: str, schedule: Schedule, name: str, position: float) -> float:
    """Returns the schedule's number for the tensor `name`, at a `position` from 0 (first layer) to 1 (last layer).

    `key` is the schedule's recipe key, for the error that is raised if no rule matches.
    """
    for rule in as_rules(schedule):
        if rule["filter"] == MATCH_ALL or rule["filter"] in name:
            return _interpolate(rule["value"], position)
    raise InputError(f"No rule of {key} matches {name}. End its list with a 'value' that has no filter.")


def _interpolate(gradient: Gradient, position: float) -> float:
    if not isinstance(gradient, tuple):
        return gradient
    last_index = len(gradient) - 1
    index, fraction = divmod(position * last_index, 1)
    before = gradient[int(index)]
    after = gradient[min(int(index) + 1, last_index)]
    if before == after:  # The weighted mean of two equal numbers could be off by a rounding error.
        return before
    return (1 - fraction) * before + fraction * after


def scale_schedule(schedule: Any, factor: float) -> Any:
    """Returns the schedule with each of its numbers multiplied by `factor`."""
    if isinstance(schedule, dict):
        return schedule | {"value": scale_schedule(schedule["value"], factor)}
    if isinstance(schedule, tuple):
        return tuple(scale_schedule(item, factor) for item in schedule)
    return schedule * factor


def format_schedule(schedule: Any) -> str:
    """Returns the schedule as short text for reports, such as `[mlp: [0, 1], *: 0.5]`."""
    if isinstance(schedule, dict):
        return f"{schedule['filter']}: {format_schedule(schedule['value'])}"
    if isinstance(schedule, tuple | list):
        return f"[{', '.join(map(format_schedule, schedule))}]"
    return f"{schedule:.3g}"


def parse_ranges(key: str, value: Any) -> str:
    """Returns a set of indices as checked text, such as `0-9,20,25-`. Indices start at 0, and both ends count.

    `value` is such text, one index, or a list of either.
    """
    items = value if isinstance(value, list | tuple | range) else [value]
    parts = []
    for item in items:
        text = str(item) if isinstance(item, int | str) else ""
        parts += [part.strip() for part in text.split(",")]
    if not parts or not all(map(_is_valid_range, parts)):
        raise InputError(f"{key} must be indices or ranges from 0, such as 4, 0-9 or 20- (to the end).")
    return ",".join(parts)


def _is_valid_range(text: str) -> bool:
    match = _RANGE.fullmatch(text)
    if match is None:
        return False
    return match["last"] is None or int(match["last"]) >= int(match["first"])


def parse_band(key: str, value: Any) -> str:
    """Returns what `parse_ranges` does, except that a pair of indices is read as the two ends of one range."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if is_pair and all(isinstance(end, int | str) and str(end).isdecimal() for end in value):
        return parse_ranges(key, f"{value[0]}-{value[1]}")
    return parse_ranges(key, value)


def expand_ranges(ranges: str, count: int) -> list[int]:
    """Returns, in order, the integers below `count` that `ranges` covers. `ranges` comes from `parse_ranges`."""
    covered: set[int] = set()
    for first, dash, last in _RANGE.findall(ranges):
        if last:
            stop = int(last) + 1
        elif dash:
            stop = count
        else:
            stop = int(first) + 1
        covered.update(range(int(first), min(stop, count)))
    return sorted(covered)


def highest_index(ranges: str) -> int:
    """Returns the largest index that is written out in `ranges`."""
    return max(map(int, re.findall(r"\d+", ranges)))
