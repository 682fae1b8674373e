"""The settings that a search tries: a grid, or Optuna's proposals."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any

from conversion.errors import InputError
from frism_jax.recipes import DeviceOptions, ImageOptions, MergeRecipe, make_recipe
from frism_jax.recipes.values import convert

Keys = dict[str, Any]
_SHARED = ("vlm", *(field.name for kind in (ImageOptions, DeviceOptions) for field in dataclasses.fields(kind)))
_WHOLE = [key for key, hint in typing.get_type_hints(MergeRecipe).items() if hint in (int, int | None)]


@dataclasses.dataclass(frozen=True)
class Range:
    low: float = math.nan
    high: float = math.nan
    log: bool = False


@dataclasses.dataclass(frozen=True)
class Arm:
    """A part of the space with a budget of its own, usually one method."""

    name: str
    options: dict[str, list[Any] | Range]

    def grid(self) -> list[Keys]:
        """With each range's two ends in its place."""
        lists = [[o.low, o.high] if isinstance(o, Range) else o for o in self.options.values()]
        return [dict(zip(self.options, values, strict=True)) for values in itertools.product(*lists)]

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(option, Range) for option in self.options.values())


def read_space(space: Any, trials: int | None, method: str) -> list[Arm]:
    parts = space if isinstance(space, list | tuple) else [space]
    if not space or not all(isinstance(part, Mapping) for part in parts):
        raise InputError("space must give keys and the values to try, such as {scale: [0.1, 0.3]}, or a list of those.")
    arms = []
    for part in parts:
        if shared := [key for key in part if key in _SHARED]:
            raise InputError(f"All candidates share {shared[0]}, so it cannot be in space. Move it to the top level.")
        options = {key: _option(key, value) for key, value in part.items() if key != "name"}
        methods = options.get("method", [method])
        arms.append(Arm(convert("name", part.get("name", "/".join(map(str, _listed(methods)))), str), options))
        if arms[-1].has_ranges and not trials:
            raise InputError(f"The space of {arms[-1].name} has a range, which no grid covers. Set trials.")
    if twice := [arm.name for arm in arms if ["vlm", *(other.name for other in arms)].count(arm.name) > 1]:
        raise InputError(f"The name '{twice[0]}' is taken. Give each part of space a name of its own.")
    return arms


def _listed(option: list[Any] | Range) -> list[Any]:
    return option if isinstance(option, list) else [option]


def _option(key: str, value: Any) -> list[Any] | Range:
    if not isinstance(value, Mapping):
        if not (values := list(value) if isinstance(value, list | tuple) else [value]):
            raise InputError(f"space lists no value for {key}. Give one or more.")
        hint = typing.get_type_hints(MergeRecipe, include_extras=True).get(key, str)
        numbers = [convert(key, item, hint) if isinstance(item, str) else None for item in values]
        return [own if isinstance(own, int | float) else item for item, own in zip(values, numbers, strict=True)]
    span = make_recipe(Range, value)
    if not span.low < span.high or (span.log and span.low <= 0):
        raise InputError(f"The range of {key} needs a low under its high, and above 0 with log. Mend it.")
    return span


def explore(arm: Arm, trials: int | None, seed: int, merit: Callable[[Keys], float]) -> None:
    """Calls `merit` on the whole grid if the budget covers it. The same seed and merits give the same proposals."""
    if not arm.has_ranges and len(arm.grid()) <= (trials or math.inf):
        for keys in arm.grid():
            merit(keys)
        return
    import optuna

    assert trials
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=max(2, trials // 3))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    found: dict[str, float] = {}
    for _ in range(100 * trials):  # A repeated proposal costs nothing of the budget.
        trial = study.ask()
        keys = {key: _suggest(trial, key, option) for key, option in arm.options.items()}
        if (name := repr(keys)) not in found:
            found[name] = merit(keys)
        study.tell(trial, found[name])
        if len(found) == trials:
            return


def _suggest(trial: Any, key: str, option: list[Any] | Range) -> Any:
    if isinstance(option, list):
        return option[trial.suggest_categorical(key, range(len(option)))]
    if key in _WHOLE:
        return trial.suggest_int(key, int(option.low), int(option.high), log=option.log)
    value = float(f"{trial.suggest_float(key, option.low, option.high, log=option.log):.3g}")
    return min(max(value, option.low), option.high)
