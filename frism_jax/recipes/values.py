"""The types of recipe values, and the conversion of text or Python values to them."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from conversion.errors import InputError, suggestion
from frism_jax.recipes.schedules import Schedule, parse_band, parse_ranges, parse_schedule


@dataclasses.dataclass(frozen=True)
class _Range:
    words: str
    low: float
    high: float = math.inf


PositiveInt = Annotated[int, _Range("1 or more", 1)]
NonNegativeInt = Annotated[int, _Range("0 or more", 0)]
Seed = Annotated[int, _Range("from 0 to 2147483647", 0, 2**31 - 1)]
NonNegativeFloat = Annotated[float, _Range("0 or more", 0)]
PositiveFloat = Annotated[float, _Range("above 0", math.ulp(0))]
Fraction = Annotated[float, _Range("from 0 to 1", 0, 1)]
SmallFraction = Annotated[float, _Range("above 0 and at most 0.4", math.ulp(0), 0.4)]

_Parser = Callable[[str, Any], Any]


def _schedule(number: Any) -> _Parser:
    return lambda key, value: parse_schedule(key, value, lambda item: convert(key, item, number))


def _by_donor(number: Any) -> _Parser:
    """One schedule for all donors, or a list with one for each."""

    def parse(key: str, value: Any) -> tuple[Schedule, ...]:
        listed = isinstance(value, list | tuple) and value and not any(isinstance(item, Mapping) for item in value)
        return tuple(_schedule(number)(key, item) for item in (value if listed else [value]))

    return parse


def _words(key: str, value: Any) -> tuple[str, ...]:
    """Plain words, such as MLP, are put in lower case. The names of a model's tensors keep theirs."""
    words = (word.strip() for text in convert(key, value, tuple[str, ...]) for word in text.split(","))
    return tuple(word.lower() if word.isalpha() else word for word in words)


def _mesh(key: str, value: Any) -> tuple[int, ...]:
    """`2x4x1`, a list of three, or axes by name. -1 takes the devices left over, as an unnamed `fsdp` does."""
    if isinstance(value, str) and re.search("[=:]", value):
        pairs = [re.split("[=:]", part, maxsplit=1) for part in value.strip("{} ").split(",")]
        value = {pair[0].strip(): pair[-1].strip() for pair in pairs}
    if isinstance(value, Mapping):
        defaults = {"data": 1, "fsdp": 1 if "-1" in map(str, value.values()) else -1, "tensor": 1}
        value = {str(axis).lower(): size for axis, size in value.items()}
        if unknown := [axis for axis in value if axis not in defaults]:
            raise InputError(f"{key} has no axis '{unknown[0]}'. {suggestion(str(unknown[0]), defaults)}")
        value = list((defaults | dict(value)).values())
    sizes = convert(key, re.split("[xX,]", value) if isinstance(value, str) else value, tuple[int, ...])
    if len(sizes) != 3 or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise InputError(f"{key} must be three sizes (data, fsdp, tensor), such as 1x8x2. One of them may be -1.")
    return sizes


def _names(key: str, value: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must map our names to the data's, as in {{question: query}}.")
    known = Literal["question", "image", "answer", "choices", "category", "group", "id"]
    return tuple((convert(key, ours, known), convert(key, theirs, str).lower()) for ours, theirs in value.items())


def _instruction(key: str, value: Any) -> str | None:
    """An empty text asks for no instruction. It is not the null that leaves the choice to us."""
    return "" if value == "" else convert(key, value, str | None)


Instruction = Annotated[str | None, _instruction]
Names = Annotated[tuple[tuple[str, str], ...], _names]
MeshShape = Annotated[tuple[int, int, int], _mesh]
Scale = Annotated[Schedule, _schedule(float)]
DonorWeights = Annotated[tuple[Schedule, ...], _by_donor(float)]
DonorFractions = Annotated[tuple[Schedule, ...], _by_donor(Fraction)]
Ranges = Annotated[str, parse_ranges]
Band = Annotated[str, parse_band]
Words = Annotated[tuple[str, ...], _words]

R = TypeVar("R")


def make_recipe(kind: type[R], values: Mapping[str, Any]) -> R:
    """Checks each key's name, type and range."""
    hints = typing.get_type_hints(kind, include_extras=True)
    for key in values:
        if key not in hints:
            raise InputError(f"Unknown recipe key '{key}'. {suggestion(key, hints)}")
    return kind(**{key: convert(key, value, hints[key]) for key, value in values.items()})


_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLEANS |= {"1": True, "1.0": True, "0": False, "0.0": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def convert(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        is_null = value is None or (isinstance(value, str) and value.lower() in _NULLS)
        return None if is_null else convert(key, value, arguments[0])
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(key, item, arguments[0]) for item in items)
    if origin is Literal:
        word = convert(key, value, str)
        spellings = {known.lower(): known for known in arguments}
        if word.lower() not in spellings:
            raise InputError(f"Unknown {key} '{word}'. {suggestion(word.lower(), arguments)}")
        return spellings[word.lower()]
    if origin is Annotated and callable(arguments[1]):
        return arguments[1](key, value)
    if origin is Annotated:
        number, limits = convert(key, value, arguments[0]), arguments[1]
        if not limits.low <= number <= limits.high:
            raise InputError(f"{key} must be {limits.words}, not {value}.")
        return number
    if isinstance(value, list | tuple | Mapping):
        raise InputError(f"{key} must be {_WORDS[hint]}, not a list or a mapping.")
    try:
        return _scalar(value, hint)
    except (KeyError, ValueError) as error:
        raise InputError(f"{key} must be {_WORDS[hint]}, not '{value}'.") from error


def _scalar(value: Any, kind: type) -> Any:
    text = str(value)
    if kind is str:
        if not isinstance(value, str | os.PathLike) or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            raise ValueError(text)
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(text)
    return int(text) if kind is int and text.isdecimal() else kind(number)
