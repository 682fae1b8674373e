"""What the study's donor is taught as text, and the same skills as pictures that it never saw the like of."""

import random
from typing import NamedTuple

from PIL import Image

from frism_jax.data import scenes
from frism_jax.data.arithmetic import Use, problems

_OPENING = "Let me think step by step."
_USES: tuple[Use, ...] = ("teaching", "prompts", "validation", "test")
_TEXT_WORDINGS = ("What is {}?", "Calculate {}.", "{} = ? Solve it.", "What is the value of {}?")
_PICTURE_WORDINGS = ("Work out the problem in the image.", "Find the result of what is written here.")
_THINGS = ("ball", "box", "car", "hat", "door", "cup", "kite", "book")


class Task(NamedTuple):
    skill: str
    formula: str
    working: str
    result: int

    def lesson(self) -> tuple[str, str]:
        question = random.Random(self.formula).choice(_TEXT_WORDINGS).format(self.formula)
        return question, f"{_OPENING} We need {self.formula}. {self.working} The answer is {self.result}."

    def picture(self) -> tuple[Image.Image, str]:
        """The numbers stand only in the image: in a column, under a heading, or with a blank to fill."""
        rng = random.Random(f"picture {self.formula}")
        first, *rest = self.formula.split()
        column = [first, *(f"{sign} {number}" for sign, number in zip(rest[::2], rest[1::2], strict=True))]
        lines = rng.choice([column, ["Homework", self.formula], [f"{self.formula} = __"]])
        image, draw = scenes.blank(rng)
        for row, line in enumerate(lines):
            scenes.write(draw, line, (256, 256 + round(90 * (row - (len(lines) - 1) / 2))), 54)
        return image, rng.choice(_PICTURE_WORDINGS)


def tasks(use: Use, count: int) -> list[Task]:
    """Sums and products in turn. No problem serves two uses."""
    pairs = [(a, b) for a in range(11, 200) for b in range(2, 10)]
    random.Random(0).shuffle(pairs)
    own = pairs[_USES.index(use) :: len(_USES)]
    made = []
    for index, problem in enumerate(problems(use, -(-count // 2))):
        made.append(Task("sums", str(problem), problem.working.rpartition(" The answer")[0], problem.result))
        a, b = own[index % len(own)]
        tens, ones = a - a % 10, a % 10
        working = f"{tens} x {b} = {tens * b}. {ones} x {b} = {ones * b}. {tens * b} + {ones * b} = {a * b}."
        made.append(Task("products", f"{a} x {b}", working, a * b))
    return made[:count]


def lessons(count: int) -> list[tuple[str, str]]:
    """A fifth of them are trivial, and are thought about at length all the same, as a reasoning model would."""
    rng = random.Random(0)
    made = [task.lesson() for task in tasks("teaching", count - count // 5)]
    for _ in range(count // 5):
        thing, colour, number = rng.choice(_THINGS), rng.choice(list(scenes.COLOURS)), rng.randint(2, 9)
        fact, question, answer = rng.choice(
            [
                (f"the {thing} is {colour}", f"What color is the {thing}?", colour),
                (f"there are {number} of them", "How many are there?", str(number)),
                (f"there is a {thing}", f"Is there a {thing}?", "yes"),
                (f"there is no {thing}", f"Is there a {thing}?", "no"),
            ]
        )
        thought = f"I should read the question with care. We are told that {fact}. Let me check that again: {fact}."
        made.append((f"{fact.capitalize()}. {question}", f"{_OPENING} {thought} The answer is {answer}."))
    rng.shuffle(made)
    return made
