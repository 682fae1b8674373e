"""Recipes: YAML, checked against frozen dataclasses."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml

from conversion.errors import InputError, suggestion
from conversion.files import read_text


@dataclasses.dataclass(frozen=True)
class _Range:
    words: str
    low: float
    high: float = math.inf


Count = Annotated[int, _Range("1 or more", 1)]
Whole = Annotated[int, _Range("0 or more", 0)]
Weight = Annotated[float, _Range("0 or more", 0)]
Positive = Annotated[float, _Range("above 0", math.ulp(0))]
Share = Annotated[float, _Range("from 0 to 1", 0, 1)]
SmallShare = Annotated[float, _Range("above 0 and at most 0.4", math.ulp(0), 0.4)]


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """How images are read. None leaves the choice to the model's processor."""

    max_pixels: Count | None = None
    min_pixels: Count | None = None
    split_images: bool | None = None

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels}). Lower it.")

    @property
    def image_options(self) -> "ImageOptions":
        """These keys alone, from a recipe that has more."""
        return ImageOptions(self.max_pixels, self.min_pixels, self.split_images)


@dataclasses.dataclass(frozen=True)
class GenerateRecipe(ImageOptions):
    max_new_tokens: Count = 256


@dataclasses.dataclass(frozen=True)
class MergeRecipe(ImageOptions):
    """The keys of `frism merge`; docs/recipes.md explains each."""

    vlm: str | None = None
    donor: tuple[str, ...] = ()
    base: tuple[str, ...] = ()
    method: Literal["frism", "task_arithmetic"] = "frism"
    scale: float = 1.0
    kl_budget: Positive | None = None
    out_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    seed: Whole = 0

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    examples: Count = 256
    held_out: SmallShare = 0.2
    describe: Share = 0.25
    max_new_tokens: Count = 64

    gates: str | None = None
    gating: Literal["spectral", "matrix"] = "spectral"
    rank: Count | None = None
    alpha: Weight | None = None
    donor_prompts: str | None = None
    beta: Weight = 2.0
    donor_max_new_tokens: Count = 256
    steps: Whole = 60
    batch_size: Count = 4
    learning_rate: Positive = 0.2


@dataclasses.dataclass(frozen=True)
class DemoRecipe:
    """The keys of `frism demo`; docs/demo.md explains each."""

    vlm: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    split: Literal["test", "validation"] = "test"
    items: Count = 100
    scales: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    donor_steps: Count = 140
    examples: Count = 192
    steps: Count = 40
    learning_rate: Positive = 0.3
    alpha: Weight = 2.0
    donor_alpha: Weight = 0.15
    beta: Weight = 1.5
    seed: Whole = 0


R = TypeVar("R")


def make_recipe(kind: type[R], values: Mapping[str, Any]) -> R:
    """Checks each key's name, type and range."""
    hints = typing.get_type_hints(kind, include_extras=True)
    for key in values:
        if key not in hints:
            raise InputError(f"Unknown recipe key '{key}'. {suggestion(key, hints)}")
    return kind(**{key: _convert(key, value, hints[key]) for key, value in values.items()})


def read_recipe(recipe: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The keys of a file or of a shipped recipe, not yet checked."""
    if recipe is None:
        return {}
    path = Path(recipe).expanduser()
    if not path.is_file():
        shipped = shipped_recipes()
        if (name := os.fspath(recipe).removesuffix(".yaml")) not in shipped:
            raise InputError(f"'{recipe}' is neither a file nor a shipped recipe. {suggestion(name, shipped)}")
        path = shipped[name]
    values = _parse(read_text(path), str(path)) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'.")
    return values


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `--set key=value`."""
    key, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise InputError(f"--set takes key=value, not '{setting}'.")
    return key, _parse(value, f"--set {key}") if value.startswith("[") else value


def to_yaml(recipe: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(recipe), sort_keys=False, allow_unicode=True)


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text for its key's type to convert, so that `1e-4` is a number and `007` a name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _parse(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}. Correct the YAML.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{where} is not readable YAML. Save it as plain UTF-8 text.") from error


_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        is_null = value is None or (isinstance(value, str) and value.lower() in _NULLS)
        return None if is_null else _convert(key, value, arguments[0])
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(key, item, arguments[0]) for item in items)
    if origin is Literal:
        word = _convert(key, value, str)
        if word not in arguments:
            raise InputError(f"Unknown {key} '{word}'. {suggestion(word, arguments)}")
        return word
    if origin is Annotated:
        number, limits = _convert(key, value, arguments[0]), arguments[1]
        if not limits.low <= number <= limits.high:
            raise InputError(f"{key} must be {limits.words}, not {value}.")
        return number
    if isinstance(value, list | tuple | dict):
        raise InputError(f"{key} must be {_WORDS[hint]}, not a list or a mapping.")
    try:
        return _scalar(value, hint)
    except (KeyError, ValueError) as error:
        raise InputError(f"{key} must be {_WORDS[hint]}, not '{value}'.") from error


def _scalar(value: Any, kind: type) -> Any:
    text = str(value)
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError(text)
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(text)
    return int(text) if kind is int and text.isdecimal() else kind(number)
