"""Properties of scoring that hold for any answer."""

import random
import string

import pytest

from frism_jax.evaluate.answers.scoring import score_reply


def _number(rng):
    whole, decimals = rng.randrange(1, 10 ** rng.randint(1, 20)), rng.randrange(10**9)
    return rng.choice(
        [
            f"{whole}",
            f"-{whole}",
            f"{whole:,}",
            f"{whole}.{decimals}",
            f"0.0000000{whole}",
            f"{whole % 90 + 10}.{decimals % 90 + 10}E-{rng.randint(10, 30)}",
            f"{whole % 90 + 10}/{decimals % 90 + 10}",
            f"{whole}%",
            f"${whole}",
            f"{whole} cm",
        ]
    )


def _date_or_range(rng):
    year, month, day = rng.randint(1900, 2099), rng.randint(1, 12), rng.randint(1, 28)
    dates = [f"{year}-{month:02}-{day:02}", f"{month}/{day}/{year}", f"{day:02}.{month:02}.{year}", f"{month}:{day:02}"]
    ranges = [f"{month}-{day}", f"{month}.5 \u2013 {day}.5", f"{month}%-{day}%", f"{year}-{year + day}"]
    return rng.choice([*dates, *ranges, f"+1 555-{year}"])


def _anything(rng):
    pieces = [
        *string.printable,
        *"é北。\u2019\u2212²½°π√",
        "\\frac{1}{2}",
        "\\boxed{3}",
        " or ",
        "The answer is ",
        "**",
    ]
    pieces += ["<answer>", "</answer>", "<think>", "</think>", "yes", "no", "the ", "e\u0301", "\ud83d"]
    return "".join(rng.choices(pieces, k=rng.randint(1, 8)))


def test_any_answer_scores_one_against_itself(ask):
    rng = random.Random(0)
    answers = [draw(rng) for draw in (_number, _date_or_range, _anything, _anything) for _ in range(300)]
    answers = [answer.strip() for answer in answers if answer.strip() and not answer.strip().startswith("[")]
    for votes in (1, 10):
        questions = ask(*({"answers": [answer] * votes} for answer in answers))
        pairs = zip(questions, answers, strict=True)
        assert [answer for question, answer in pairs if score_reply(question, answer, True).score != 1] == []


@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "\\boxed{{{}}}"])
def test_changing_one_digit_scores_zero(ask, form):
    rng = random.Random(0)
    answers = [draw(rng) for draw in (_number, _date_or_range) for _ in range(300)]
    for question, answer in zip(ask(*({"answer": answer} for answer in answers)), answers, strict=True):
        place = rng.choice([place for place, character in enumerate(answer) if character.isdigit()])
        changed = answer[:place] + rng.choice(string.digits.replace(answer[place], "")) + answer[place + 1 :]
        found = [score_reply(question, form.format(reply), True).score for reply in (answer, changed)]
        assert found == [1, 0], (answer, changed)
