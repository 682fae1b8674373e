"""The types of recipe values, and `make_recipe`, which fills a dataclass of such values.

A recipe class is a plain frozen dataclass. Its fields may be `int`, `float`, `bool`, `str`, a `Literal` of strings,
`X | None`, `tuple[X, ...]`, or one of the annotated types here. `recipes/validation.py` does the conversion.
"""

import functools
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from conversion.errors import InputError, suggestion
from frism_jax.recipes.schedules import Schedule, is_list_of_rules, parse_band, parse_ranges, parse_schedule
from frism_jax.recipes.validation import Bounds, convert

Recipe = TypeVar("Recipe")


def make_recipe(kind: type[Recipe], values: Mapping[str, Any]) -> Recipe:
    """Returns the dataclass `kind` with each of `values` converted to its field's type.

    An unknown key, or a value of the wrong type or out of range, raises an `InputError` that names the key.
    """
    hints = typing.get_type_hints(kind, include_extras=True)
    for key in values:
        if key not in hints:
            raise InputError(f"Unknown recipe key '{key}'. {suggestion(key, hints)}")
    return kind(**{key: convert(key, value, hints[key]) for key, value in values.items()})


PositiveInt = Annotated[int, Bounds("1 or more", ge=1)]
NonNegativeInt = Annotated[int, Bounds("0 or more", ge=0)]
Seed = Annotated[int, Bounds("from 0 to 2147483647", ge=0, le=2**31 - 1)]
NonNegativeFloat = Annotated[float, Bounds("0 or more", ge=0)]
PositiveFloat = Annotated[float, Bounds("above 0", gt=0)]
Fraction = Annotated[float, Bounds("from 0 to 1", ge=0, le=1)]
SmallFraction = Annotated[float, Bounds("above 0 and at most 0.4", gt=0, le=0.4)]
SmallFractionOrZero = Annotated[float, Bounds("from 0 to 0.4", ge=0, le=0.4)]

_MESH_AXES = ("data", "fsdp", "tensor")
_REMAINING_DEVICES = -1
_QuestionField = Literal["question", "image", "answer", "choices", "category", "group", "id"]


def _parse_schedule_of(number_type: Any, key: str, value: Any) -> Schedule:
    return parse_schedule(key, value, lambda number: convert(key, number, number_type))


def _parse_schedule_per_donor(number_type: Any, key: str, value: Any) -> tuple[Schedule, ...]:
    """Returns one schedule for all donors, or one per donor if `value` is a list of anything but rules."""
    is_per_donor = isinstance(value, list | tuple) and len(value) > 0 and not is_list_of_rules(value)
    schedules = value if is_per_donor else [value]
    return tuple(_parse_schedule_of(number_type, key, schedule) for schedule in schedules)


def _parse_words(key: str, value: Any) -> tuple[str, ...]:
    """Splits text at commas. Plain words, such as MLP, are put in lower case; the names of tensors keep their case."""
    words = []
    for text in convert(key, value, tuple[str, ...]):
        words += [word.strip() for word in text.split(",")]
    return tuple(word.lower() if word.isalpha() else word for word in words)


def _parse_mesh(key: str, value: Any) -> tuple[int, ...]:
    """Returns the sizes of the mesh axes from `2x4x1`, from a list of three, or from axes by name."""
    if isinstance(value, str) and re.search("[=:]", value):
        value = _split_named_axes(value)
    if isinstance(value, Mapping):
        value = _fill_unnamed_axes(key, value)
    if isinstance(value, str):
        value = re.split("[xX,]", value)
    sizes = convert(key, value, tuple[int, ...])
    are_valid = all(size >= 1 or size == _REMAINING_DEVICES for size in sizes)
    if len(sizes) != len(_MESH_AXES) or not are_valid or sizes.count(_REMAINING_DEVICES) > 1:
        raise InputError(f"{key} must be three sizes (data, fsdp, tensor), such as 1x8x2. One of them may be -1.")
    return sizes


def _split_named_axes(text: str) -> dict[str, str]:
    """Reads `data=2,tensor=4` or `{data: 2, tensor: 4}`."""
    sizes = {}
    for entry in text.strip("{} ").split(","):
        name_and_size = re.split("[=:]", entry, maxsplit=1)
        sizes[name_and_size[0].strip()] = name_and_size[-1].strip()
    return sizes


def _fill_unnamed_axes(key: str, named_sizes: Mapping[Any, Any]) -> list[Any]:
    """Returns all three sizes. An unnamed axis has size 1, but `fsdp` takes the remaining devices if no other does."""
    sizes: dict[str, Any] = dict.fromkeys(_MESH_AXES, 1)
    if str(_REMAINING_DEVICES) not in map(str, named_sizes.values()):
        sizes["fsdp"] = _REMAINING_DEVICES
    for name, size in named_sizes.items():
        axis = str(name).lower()
        if axis not in _MESH_AXES:
            raise InputError(f"{key} has no axis '{axis}'. {suggestion(axis, _MESH_AXES)}")
        sizes[axis] = size
    return list(sizes.values())


def _parse_column_names(key: str, value: Any) -> tuple[tuple[str, str], ...]:
    """Returns pairs of a question's field and the column of the data that holds it, in lower case."""
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must map our names to the data's, as in {{question: query}}.")
    return tuple(
        (convert(key, field, _QuestionField), convert(key, column, str).lower()) for field, column in value.items()
    )


def _parse_instruction(key: str, value: Any) -> str | None:
    """Keeps an empty text, which asks for no instruction, apart from null, which asks for the default one."""
    return "" if value == "" else convert(key, value, str | None)


Instruction = Annotated[str | None, _parse_instruction]
ColumnNames = Annotated[tuple[tuple[str, str], ...], _parse_column_names]
MeshShape = Annotated[tuple[int, int, int], _parse_mesh]
Scale = Annotated[Schedule, functools.partial(_parse_schedule_of, float)]
DonorWeights = Annotated[tuple[Schedule, ...], functools.partial(_parse_schedule_per_donor, float)]
DonorFractions = Annotated[tuple[Schedule, ...], functools.partial(_parse_schedule_per_donor, Fraction)]
Ranges = Annotated[str, parse_ranges]
Band = Annotated[str, parse_band]
ModuleNames = Annotated[tuple[str, ...], _parse_words]
