"""The conversion of recipe values to the types of a dataclass's fields."""

import dataclasses
import doctest
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from conversion.errors import InputError
from frism_jax.recipes import validation
from frism_jax.recipes.values import Fraction, MeshShape, PositiveFloat, Scale, Seed, make_recipe


@dataclasses.dataclass(frozen=True)
class Options:
    count: int = 0
    rate: PositiveFloat | None = 1.0
    seed: Seed = 0
    enabled: bool = False
    path: str = ""
    choice: Literal["Fast", "slow"] = "slow"
    fractions: tuple[Fraction, ...] = ()
    mesh: MeshShape | None = None
    scale: Scale = 1.0
    unspelled: bytes = b""


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("count", "1e2", 100),
        ("count", str(2**64 + 1), 2**64 + 1),
        ("rate", 2, 2.0),
        ("rate", np.float32(0.1), 0.1),
        ("rate", "None", None),
        ("enabled", "ON", True),
        ("path", Path("a\udc80"), "a\udc80"),
        ("choice", "fAST", "Fast"),
        ("fractions", "1", (1.0,)),
        ("mesh", "Tensor=2", (1, -1, 2)),
        ("scale", [{"value": ["0", 1]}], ({"filter": "*", "value": (0.0, 1.0)},)),
    ],
)
def test_spellings(key, given, expected):
    assert repr(getattr(make_recipe(Options, {key: given}), key)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("count", True, "count must be a whole number, not 'True'."),
        ("count", "inf", "count must be a whole number, not 'inf'."),
        ("rate", "nan", "rate must be a number, not 'nan'."),
        ("rate", "0e0", "rate must be above 0, not 0e0."),
        ("seed", 2**31, "seed must be from 0 to 2147483647, not 2147483648."),
        ("enabled", "y", "enabled must be true or false, not 'y'."),
        ("path", 7, "path must be text, not '7'."),
        ("path", "\ud83d", "path must be text, not '\ud83d'."),
        ("choice", "Slw", "Unknown choice 'Slw'. Did you mean 'slow'?"),
        ("fractions", [0, [1]], "fractions must be a number, not a list or a mapping."),
        ("mesh", {"tensr": 2}, "mesh has no axis 'tensr'. Did you mean 'tensor'?"),
        ("unspelled", 7, "unspelled is not valid. Input should be a valid bytes."),
    ],
    ids=ascii,
)
def test_errors_name_the_key_and_what_it_takes(key, given, message):
    with pytest.raises(InputError) as caught:
        make_recipe(Options, {key: given})
    assert str(caught.value) == message


def test_the_command_line_starts_without_pydantic():
    code = "import sys, frism_jax.cli.main, frism_jax.recipes.values; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_in_the_docstring():
    outcome = doctest.testmod(validation)
    assert outcome.attempted and not outcome.failed


def test_declaring_recipes_imports_no_slow_library():
    code = "import sys, frism_jax.recipes; print(sorted({'ml_dtypes', 'jaxtyping', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
