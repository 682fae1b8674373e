"""Converts a recipe value to its key's type, with pydantic.

Values come as text from YAML files and `--set`, or as Python objects from keyword arguments. Recipes accept other
spellings than pydantic does: `1e2` is a whole number, `~` is null, a choice may be in any case, and one item stands
for a list of one. So each type annotation is first rewritten into one that has validators for those spellings and for
our error messages, and is then given to a `TypeAdapter`.

pydantic is imported on first use, so that `frism --help` does not wait for it. Adapters are built per annotation and
not per dataclass, so only the keys that a recipe sets cost anything.
"""

import dataclasses
import functools
import math
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from conversion.errors import InputError, suggestion

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationInfo

Parser = Callable[[str, Any], Any]
"""A function from a key and a raw value to the converted value, which raises `InputError` for a bad one.

`Annotated[SomeType, parser]` has it take over the whole conversion.
"""

_Check = Callable[[Any], Any]
"""pydantic's validation of the annotated type. It raises `ValidationError`, which is a `ValueError`."""

_NULL_SPELLINGS = ("", "~", "null", "none")
_TRUE_SPELLINGS = ("true", "yes", "on", "1", "1.0")
_FALSE_SPELLINGS = ("false", "no", "off", "0", "0.0")
_UNUSABLE_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
"""What no path can hold: NUL, and the surrogates other than those that stand for a file name's undecodable bytes."""


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The range of a number, as in `Annotated[int, Bounds("1 or more", ge=1)]`. The limits are named as in pydantic."""

    description: str
    """The words that complete the error message "steps must be ..."."""
    gt: float | None = None
    ge: float | None = None
    le: float | None = None


def convert(key: str, value: Any, hint: Any) -> Any:
    """Returns `value` as the type `hint`, or raises an `InputError` that names `key` and says what it takes.

    >>> convert("steps", "1e2", int | None), convert("donor", "a", tuple[str, ...])
    (100, ('a',))
    """
    from pydantic import ValidationError

    try:
        return _type_adapter(hint).validate_python(value, context=key)
    except _Refusal as refusal:
        raise refusal.error from None
    except ValidationError as error:  # It comes from a type that has no validator of ours.
        raise InputError(f"{key} is not valid. {error.errors()[0]['msg']}.") from error


class _Refusal(Exception):
    """Carries an `InputError` through pydantic, which would catch and reword it because it is a `ValueError`."""

    def __init__(self, error: InputError) -> None:
        super().__init__()
        self.error = error


@functools.cache
def _type_adapter(hint: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(_with_validators(hint))


def _with_validators(hint: Any) -> Any:
    """Returns an annotation for the same values as `hint`, which also accepts the spellings of recipes."""
    from pydantic import BeforeValidator, Field

    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is Annotated:
        return _annotated_with_validators(arguments[0], arguments[1:])
    if origin in (typing.Union, types.UnionType):  # Recipes have only unions of the form `X | None`.
        return Annotated[_with_validators(arguments[0]) | None, BeforeValidator(_read_null)]
    if origin is tuple:  # Recipes have only tuples of the form `tuple[X, ...]`.
        items = types.GenericAlias(tuple, (_with_validators(arguments[0]), ...))
        return Annotated[items, BeforeValidator(_read_list)]
    if origin is Literal:
        return _wrapped(hint, functools.partial(_validate_choice, arguments))
    if hint in _SCALARS:
        strict_type = Annotated[hint, Field(strict=True, allow_inf_nan=False if hint is float else None)]
        return _wrapped(strict_type, functools.partial(_validate_scalar, _SCALARS[hint]))
    return hint


def _annotated_with_validators(base_type: Any, metadata: Sequence[Any]) -> Any:
    """Does what `_with_validators` does, for `Annotated[base_type, *metadata]`."""
    from pydantic import Field

    for item in metadata:
        if isinstance(item, Bounds):
            bounded_type = Annotated[base_type, Field(gt=item.gt, ge=item.ge, le=item.le)]
            return _wrapped(bounded_type, functools.partial(_validate_bounded, base_type, item))
        if callable(item):
            return _wrapped(Any, functools.partial(_run_parser, item))
    return _with_validators(base_type)


def _wrapped(hint: Any, validate: Callable[[str, Any, _Check], Any]) -> Any:
    """Returns `hint` with `validate(key, value, check)` around pydantic's check of it."""
    from pydantic import WrapValidator

    def validator(value: Any, check: _Check, info: "ValidationInfo") -> Any:
        try:
            return validate(str(info.context), value, check)
        except InputError as error:
            raise _Refusal(error) from error

    return Annotated[hint, WrapValidator(validator)]


@dataclasses.dataclass(frozen=True)
class _Scalar:
    """How a scalar type is called in error messages, and the function that reads its spellings."""

    description: str
    read: Callable[[Any], Any]


def _validate_scalar(scalar: _Scalar, key: str, value: Any, check: _Check) -> Any:
    if isinstance(value, list | tuple | Mapping):
        raise InputError(f"{key} must be {scalar.description}, not a list or a mapping.")
    try:
        return check(scalar.read(value))
    except ValueError as error:
        raise InputError(f"{key} must be {scalar.description}, not '{value}'.") from error


def _validate_bounded(number_type: type, bounds: Bounds, key: str, value: Any, check: _Check) -> Any:
    number = convert(key, value, number_type)
    try:
        return check(number)
    except ValueError as error:
        raise InputError(f"{key} must be {bounds.description}, not {value}.") from error


def _validate_choice(choices: Sequence[str], key: str, value: Any, check: _Check) -> Any:
    text = convert(key, value, str)
    by_lower_case = {choice.lower(): choice for choice in choices}
    try:
        return check(by_lower_case.get(text.lower()))
    except ValueError as error:
        raise InputError(f"Unknown {key} '{text}'. {suggestion(text.lower(), choices)}") from error


def _run_parser(parser: Parser, key: str, value: Any, check: _Check) -> Any:
    return check(parser(key, value))


def _read_null(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in _NULL_SPELLINGS else value


def _read_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _read_float(value: Any) -> float:
    """Reads the value's text, so that True is no number, and NumPy's float32 0.1 is Python's 0.1."""
    return float(str(value))


def _read_int(value: Any) -> int | float:
    """Returns an int for any spelling of a whole number, and otherwise a float, which pydantic refuses."""
    number = _read_float(value)
    if math.isfinite(number) and str(value).isdecimal():
        return int(str(value))  # A float would lose the last digits of a large seed.
    return int(number) if number.is_integer() else number


def _read_bool(value: Any) -> bool | None:
    """Returns None, which pydantic refuses, for anything but a spelling of true or false."""
    text = str(value).lower()
    return text in _TRUE_SPELLINGS if text in _TRUE_SPELLINGS + _FALSE_SPELLINGS else None


def _read_text(value: Any) -> str | None:
    """Returns None, which pydantic refuses, for anything but a path or a string that could be one."""
    if not isinstance(value, str | os.PathLike) or _UNUSABLE_CHARACTER.search(str(value)):
        return None
    return str(value)


_SCALARS = {
    int: _Scalar("a whole number", _read_int),
    float: _Scalar("a number", _read_float),
    bool: _Scalar("true or false", _read_bool),
    str: _Scalar("text", _read_text),
}
