"""The arithmetic that the study's donor learns from text, and the same arithmetic as images to test the merges on."""

import itertools
import math
import random
from typing import NamedTuple

from PIL import Image

from frism_jax.data.synthetic.arithmetic import Problem, Split, problems
from frism_jax.data.synthetic.drawing import CENTRE, COLOURS, draw_text, new_canvas

_OPENING = "Let me think step by step."
_SPLITS: tuple[Split, ...] = ("teaching", "prompts", "validation", "test")
_TEXT_TEMPLATES = ("What is {}?", "Calculate {}.", "{} = ? Solve it.", "What is the value of {}?")
_IMAGE_QUESTIONS = ("Work out the problem in the image.", "Find the result of what is written here.")
_OBJECTS = ("ball", "box", "car", "hat", "door", "cup", "kite", "book")
_LINE_HEIGHT = 90
_FONT_SIZE = 54


class Task(NamedTuple):
    """One problem. Its formula seeds its wording and its image, so both are always the same."""

    skill: str
    """Either "sums" or "products"."""
    formula: str
    solution: str
    """The steps that lead to the result."""
    result: int

    def as_text(self) -> tuple[str, str]:
        """Returns the question, and an answer that works it out step by step."""
        question = random.Random(self.formula).choice(_TEXT_TEMPLATES).format(self.formula)
        return question, f"{_OPENING} We need {self.formula}. {self.solution} The answer is {self.result}."

    def as_image(self) -> tuple[Image.Image, str]:
        """Returns an image of the formula, and a question that has no numbers.

        The formula is written in a column, under a heading, or with a blank to fill in.
        """
        rng = random.Random(f"picture {self.formula}")
        first_operand, *rest = self.formula.split()
        further_operands = [f"{sign} {operand}" for sign, operand in zip(rest[::2], rest[1::2], strict=True)]
        layouts = [[first_operand, *further_operands], ["Homework", self.formula], [f"{self.formula} = __"]]
        lines = rng.choice(layouts)

        image, draw = new_canvas(rng)
        middle_index = (len(lines) - 1) / 2
        for index, line in enumerate(lines):
            y = CENTRE + round(_LINE_HEIGHT * (index - middle_index))
            draw_text(draw, line, (CENTRE, y), _FONT_SIZE)
        return image, rng.choice(_IMAGE_QUESTIONS)


def tasks(split: Split, count: int) -> list[Task]:
    """Returns `count` tasks, with sums and products in turn. No problem is in two splits."""
    all_factors = list(itertools.product(range(11, 200), range(2, 10)))
    random.Random(0).shuffle(all_factors)
    split_factors = all_factors[_SPLITS.index(split) :: len(_SPLITS)]

    alternating = []
    sums = problems(split, math.ceil(count / 2))
    for problem, (a, b) in zip(sums, itertools.cycle(split_factors)):
        alternating += [_sum_task(problem), _product_task(a, b)]
    return alternating[:count]


def _sum_task(problem: Problem) -> Task:
    solution, _, _ = problem.worked_solution.rpartition(" The answer")
    return Task("sums", str(problem), solution, problem.result)


def _product_task(a: int, b: int) -> Task:
    """Returns the task `a x b`, which is solved by multiplying the tens and the ones of `a` separately."""
    ones = a % 10
    tens = a - ones
    solution = f"{tens} x {b} = {tens * b}. {ones} x {b} = {ones * b}. {tens * b} + {ones * b} = {a * b}."
    return Task("products", f"{a} x {b}", solution, a * b)


def training_examples(count: int) -> list[tuple[str, str]]:
    """Returns the questions and answers that the donor is fine-tuned on, in random order.

    A fifth of the questions are trivial, and their answers think at length all the same, as a reasoning model's do.
    """
    rng = random.Random(0)
    trivial_count = count // 5
    examples = [task.as_text() for task in tasks("teaching", count - trivial_count)]
    examples += [_trivial_example(rng) for _ in range(trivial_count)]
    rng.shuffle(examples)
    return examples


def _trivial_example(rng: random.Random) -> tuple[str, str]:
    """Returns a question that states a fact and then asks for it, and a long-winded answer."""
    thing = rng.choice(_OBJECTS)
    colour = rng.choice(list(COLOURS))
    number = rng.randint(2, 9)
    fact, question, answer = rng.choice(
        [
            (f"the {thing} is {colour}", f"What color is the {thing}?", colour),
            (f"there are {number} of them", "How many are there?", str(number)),
            (f"there is a {thing}", f"Is there a {thing}?", "yes"),
            (f"there is no {thing}", f"Is there a {thing}?", "no"),
        ]
    )
    thought = f"I should read the question with care. We are told that {fact}. Let me check that again: {fact}."
    return f"{fact.capitalize()}. {question}", f"{_OPENING} {thought} The answer is {answer}."
