"""The settings that a search tries: every point of a grid, or Optuna's proposals."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from conversion.errors import InputError
from frism_jax.methods.recipe import merge_key_type
from frism_jax.recipes import DeviceOptions, ImageOptions, make_recipe
from frism_jax.recipes.validation import convert

if TYPE_CHECKING:
    import optuna

Keys = dict[str, Any]
"""Merge keys, each with one value."""
_FIXED_KEYS = (
    "vlm",
    *(field.name for field in (*dataclasses.fields(ImageOptions), *dataclasses.fields(DeviceOptions))),
)
"""All candidates run on the one loaded VLM and its image features, so these keys cannot vary."""
_RESERVED_NAME = "vlm"
"""The VLM's predictions are stored under this name, beside those of each arm."""
_MAX_PROPOSALS_PER_TRIAL = 100


@dataclasses.dataclass(frozen=True)
class Range:
    """An interval to draw a number from, evenly or on a logarithmic scale."""

    low: float = math.nan
    high: float = math.nan
    log: bool = False


Choices = list[Any] | Range


@dataclasses.dataclass(frozen=True)
class Arm:
    """A part of the search space that has a separate budget of trials. It is usually one method.

    Attributes:
        choices: The values that each merge key may take.
    """

    name: str
    choices: dict[str, Choices]

    def grid(self) -> list[Keys]:
        """Returns every combination of values. A range contributes its two ends."""
        axes = [[values.low, values.high] if isinstance(values, Range) else values for values in self.choices.values()]
        return [dict(zip(self.choices, point, strict=True)) for point in itertools.product(*axes)]

    @property
    def has_ranges(self) -> bool:
        """Whether a key has a range, which no grid covers."""
        return any(isinstance(values, Range) for values in self.choices.values())


def read_space(space: Any, trials: int | None, default_method: str) -> list[Arm]:
    """Checks the recipe's `space`, and returns its arms. An arm without a `name` is named after its methods."""
    parts = space if isinstance(space, list | tuple) else [space]
    if not space or not all(isinstance(part, Mapping) for part in parts):
        raise InputError("space must give keys and the values to try, such as {scale: [0.1, 0.3]}, or a list of those.")
    arms = [_read_arm(part, trials, default_method) for part in parts]
    names = [_RESERVED_NAME, *(arm.name for arm in arms)]
    for arm in arms:
        if names.count(arm.name) > 1:
            raise InputError(f"The name '{arm.name}' is taken. Give each part of space a different name.")
    return arms


def _read_arm(part: Mapping[str, Any], trials: int | None, default_method: str) -> Arm:
    for key in part:
        if key in _FIXED_KEYS:
            raise InputError(f"All candidates share {key}, so it cannot be in space. Move it to the top level.")
    choices = {key: _read_choices(key, value) for key, value in part.items() if key != "name"}
    methods = choices.get("method", [default_method])
    if isinstance(methods, Range):
        raise InputError("method cannot be a range. List the methods to try.")
    name = part.get("name", "/".join(map(str, methods)))
    arm = Arm(convert("name", name, str), choices)
    if arm.has_ranges and not trials:
        raise InputError(f"The space of {arm.name} has a range, which no grid covers. Set trials.")
    return arm


def _read_choices(key: str, value: Any) -> Choices:
    """Reads a mapping as a range, and anything else as one value or a list of values."""
    if isinstance(value, Mapping):
        interval = make_recipe(Range, value)
        if not interval.low < interval.high or (interval.log and interval.low <= 0):
            raise InputError(f"The range of {key} needs a low under its high, and above 0 with log. Mend it.")
        return interval
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise InputError(f"space lists no value for {key}. Give one or more.")
    return [_with_number_parsed(key, item) for item in values]


def _with_number_parsed(key: str, value: Any) -> Any:
    """A recipe's YAML is read as text. Numbers are converted here, so that the results show them as numbers."""
    if not isinstance(value, str):
        return value
    converted = convert(key, value, merge_key_type(key) or str)
    return converted if isinstance(converted, int | float) else value


def explore(arm: Arm, trials: int | None, seed: int, merit: Callable[[Keys], float]) -> None:
    """Calls `merit` on the arm's whole grid if `trials` covers it, and otherwise on that many proposals of TPE.

    The proposals seek the highest merit. The same seed and merits give the same proposals.
    """
    if trials is None or (not arm.has_ranges and len(arm.grid()) <= trials):
        for keys in arm.grid():
            merit(keys)
        return

    import optuna  # It is slow to import, and a grid does without it.

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=max(2, trials // 3))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    merits: dict[str, float] = {}
    # A proposal that was tried before is answered from `merits`, and does not count against the budget.
    for _ in range(_MAX_PROPOSALS_PER_TRIAL * trials):
        proposal = study.ask()
        keys = {key: _suggest(proposal, key, choices) for key, choices in arm.choices.items()}
        if repr(keys) not in merits:
            merits[repr(keys)] = merit(keys)
        study.tell(proposal, merits[repr(keys)])
        if len(merits) == trials:
            return


def _suggest(proposal: "optuna.Trial", key: str, choices: Choices) -> Any:
    """Returns Optuna's value for one key. A real number is rounded to three digits, to be readable in a recipe."""
    if isinstance(choices, list):
        # Optuna takes only scalars as categories, so it chooses an index.
        return choices[proposal.suggest_categorical(key, range(len(choices)))]
    if _is_integer_type(merge_key_type(key)):
        return proposal.suggest_int(key, int(choices.low), int(choices.high), log=choices.log)
    value = proposal.suggest_float(key, choices.low, choices.high, log=choices.log)
    rounded = float(f"{value:.3g}")
    return min(max(rounded, choices.low), choices.high)


def _is_integer_type(hint: Any) -> bool:
    """Returns whether a key's type is `int`, maybe optional or annotated with limits."""
    arguments = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Annotated:
        return _is_integer_type(arguments[0])
    if arguments[1:] == (type(None),):
        return _is_integer_type(arguments[0])
    return hint is int
