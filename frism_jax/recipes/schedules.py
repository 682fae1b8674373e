"""Recipe values that vary over a model: numbers by depth or by tensor name, and ranges of indices.

A schedule is a number; or a gradient, which is numbers spread evenly from the first layer to the last; or a list
of `{filter, value}` rules, of which the first whose filter is part of the tensor's name applies.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from conversion.errors import InputError

Schedule = float | tuple[float, ...] | tuple[dict[str, Any], ...]

_RANGE = re.compile(r"(\d{1,9})(?:\s*(-)\s*(\d{1,9})?)?", re.ASCII)


def parse_schedule(key: str, value: Any, number: Callable[[Any], float]) -> Schedule:
    def gradient(value: Any) -> Any:
        if value in ([], ()):
            raise InputError(f"{key} is an empty list. Give a number.")
        return tuple(map(number, value)) if isinstance(value, list | tuple) else number(value)

    def rule(item: Any) -> dict[str, Any]:
        if not isinstance(item, Mapping) or "value" not in item or not isinstance(item.get("filter") or "", str):
            raise InputError(f"Each rule of {key} needs a 'value', and may have a 'filter' that is text.")
        if unknown := [name for name in item if name not in ("filter", "value")]:
            raise InputError(f"A rule of {key} has the key '{unknown[0]}'. It takes only 'filter' and 'value'.")
        text = item.get("filter")
        return {"filter": "*" if text in (None, "", "~", "null") else text, "value": gradient(item["value"])}

    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        return tuple(map(rule, value))
    return gradient(value)


def as_rules(schedule: Any) -> tuple[dict[str, Any], ...]:
    is_rules = isinstance(schedule, tuple) and isinstance(schedule[0], dict)
    return schedule if is_rules else ({"filter": "*", "value": schedule},)


def value_at(key: str, schedule: Schedule, name: str, position: float) -> float:
    """The number for the tensor `name`, at a `position` from 0 (the first layer) to 1 (the last)."""
    for rule in as_rules(schedule):
        if rule["filter"] == "*" or rule["filter"] in name:
            if not isinstance(points := rule["value"], tuple):
                return points
            index, share = divmod(position * (len(points) - 1), 1)
            low, high = points[int(index)], points[min(int(index) + 1, len(points) - 1)]
            return low if low == high else (1 - share) * low + share * high
    raise InputError(f"No rule of {key} matches {name}. End its list with a 'value' that has no filter.")


def scale_schedule(schedule: Any, factor: float) -> Any:
    """The schedule with each number multiplied by `factor`."""
    if isinstance(schedule, dict):
        return schedule | {"value": scale_schedule(schedule["value"], factor)}
    return (
        tuple(scale_schedule(item, factor) for item in schedule) if isinstance(schedule, tuple) else schedule * factor
    )


def format_schedule(schedule: Any) -> str:
    if isinstance(schedule, dict):
        return f"{schedule['filter']}: {format_schedule(schedule['value'])}"
    return f"[{', '.join(map(format_schedule, schedule))}]" if isinstance(schedule, tuple | list) else f"{schedule:.3g}"


def parse_ranges(key: str, value: Any) -> str:
    """Indices from 0, written like `0-9,20,25-`. Both ends of a range count."""
    items = value if isinstance(value, list | tuple | range) else [value]
    parts = [part.strip() for item in items for part in (str(item) if isinstance(item, int | str) else "").split(",")]
    matches = [_RANGE.fullmatch(part) for part in parts]
    if not matches or not all(match and int(match[3] or match[1]) >= int(match[1]) for match in matches):
        raise InputError(f"{key} must be indices or ranges from 0, such as 4, 0-9 or 20- (to the end).")
    return ",".join(parts)


def parse_band(key: str, value: Any) -> str:
    """Like `parse_ranges`, but a pair is the two ends of one range."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    is_pair = is_pair and all(isinstance(end, int | str) and str(end).isdecimal() for end in value)
    return parse_ranges(key, f"{value[0]}-{value[1]}" if is_pair else value)


def indices(ranges: str, count: int) -> list[int]:
    """Those of the checked `ranges` that are below `count`."""
    chosen: set[int] = set()
    for first, dash, last in _RANGE.findall(ranges):
        chosen.update(range(int(first), min(count, int(last or (count if dash else first)) + 1)))
    return sorted(chosen)


def highest(ranges: str) -> int:
    """The largest index that is written out."""
    return max(map(int, re.findall(r"\d+", ranges)))
