"""The command-line options that the experiments on SmolVLM share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from benchmarks.igvlm.arms import ARMS
from frism_jax import InputError
from frism_jax.recipes import parse_setting

DEFAULT_ARMS = "igvlm,wrong-question,no-question"

Work = Annotated[Path, typer.Argument(help="A folder for the trained models. The data and the cache go beside it.")]
Arms = Annotated[str, typer.Option(help=f"Some of {', '.join(ARMS)}. The first is tested against the others.")]
Split = Annotated[Literal["validation", "test"], typer.Option(help="The scenes to score. Try settings on validation.")]
Seeds = Annotated[int, typer.Option(min=1, help="How many seeds each arm is trained with.")]
Keys = Annotated[list[str] | None, typer.Option(help="A recipe key, as name=value. Use a separate WORK for it.")]


def parse_arms(names: str) -> list[str]:
    """Returns the arms in the value of `--arms`, and refuses an unknown one."""
    arms = names.split(",")
    for arm in arms:
        if arm not in ARMS:
            raise typer.BadParameter(f"There is no arm '{arm}'. Choose from {', '.join(ARMS)}.")
    return arms


def parse_keys(settings: list[str] | None) -> dict[str, Any]:
    """Returns the recipe keys in the values of `--key`."""
    try:
        return dict(parse_setting(setting) for setting in settings or [])
    except InputError as error:
        raise typer.BadParameter(str(error).replace("--set", "--key", 1)) from error
