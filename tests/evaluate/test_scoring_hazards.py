"""Replies that are easy to score wrongly."""

import unicodedata

import pytest

from frism_jax.evaluate.answers.scoring import score_reply

FRUIT = ["apple", "pear", "plum", "fig"]


@pytest.fixture
def check(ask):
    """Returns a function that asserts which replies to a row score 1, and which 0."""

    def check(row, right=(), wrong=(), **keys):
        (question,) = ask(row if isinstance(row, dict) else {"answer": row}, **keys)
        found = {reply: score_reply(question, reply, True).score for reply in (*right, *wrong)}
        assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)

    return check


@pytest.mark.parametrize("kind", [None, "math"])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2020-01-05", ["It was taken on 2020-01-05.", "\\boxed{2020-01-05}"], ["2020-05-01", "2014", "\\boxed{2014}"]),
        ("10-20", ["10\u201320", "10 - 20", "From 10 to 20."], ["20-30", "-10", "10", "20"]),
        ("10%-20%", ["10% - 20%"], ["20%-30%", "-10%"]),
        ("3-1", ["The score was 3-1."], ["4-2", "2", "1-3"]),
        ("555-1234", ["555 1234"], ["556-1235", "-679"]),
        ("(555) 123-4567", ["555-123-4567"], ["(556) 123-4690"]),
        ("1/2/2020", ["On 1/2/2020."], ["2/4/2020"]),
        ("05.01.2020", [], ["05.01.2021", "5.01"]),
        ("10:30", ["It is 10:30."], ["1:3", "10:31"]),
        ("2014", [], ["2020-01-05", "\\boxed{2020-01-05}"]),
        ("2", ["3-1=2"], ["3-1", "The answer is 1-2."]),
    ],
)
def test_dates_ranges_scores_and_phone_numbers_are_never_evaluated(check, answer, right, wrong, kind):
    check(answer, right, wrong, kind=kind)


def test_a_sign_in_words_counts(check):
    replies = ["The answer is negative 42.", "It is minus 42.", "Negative 42"]
    check("-42", replies, ["50 minus 42"])
    check("42", wrong=replies)


@pytest.mark.parametrize("answer", ["31", "32"])
def test_a_hedge_between_numbers_is_wrong(check, answer):
    hedges = ["31 or 32", "either 31 or 32", "31, 32 or 33", "31 (or 32)", "31 cm or 32 cm", "31, maybe 32"]
    hedges += ["between 31 and 32", "31 to 32", "31 or maybe 32", "31. Or 32", "x = 31 or x = 32", "$31 or $32"]
    hedges += ["\\boxed{31} or \\boxed{32}", "\\boxed{31, 32}", "\\boxed{31 \\text{ or } 32}", "\\boxed{31} or 32"]
    check(answer, wrong=[form.format(hedge) for hedge in hedges for form in ("The answer is {}.", "It is {}.", "{}")])


@pytest.mark.parametrize("answer", ["A", "B"])
def test_a_hedge_between_options_is_wrong(check, answer):
    hedges = ["A, B or C", "A or B", "(A) or (B)", "A/B", "A, B", "A and B", "A. apple or B. pear", "apple or pear"]
    hedges += ["\\boxed{A} or \\boxed{B}", "\\boxed{A, B}", "option A or option B"]
    replies = [form.format(hedge) for hedge in hedges for form in ("The answer is {}.", "{}")]
    check({"choices": FRUIT, "answer": answer}, wrong=[*replies, "A. apple\nB. pear\nC. plum", "It is A or B."])
    check({"choices": FRUIT, "answer": answer}, wrong=["An apple or a pear."], hide_choices=True)
    check({"choices": ["3", "4"], "answer": answer}, wrong=["It could be (A) 3 or (B) 4", "It is 3 or 4."])


def test_a_date_matches_the_same_day_unless_its_order_is_unclear(check):
    check("2020-01-05", ["5 Jan 2020", "January 5th, 2020", "05.01.2020"], ["05/01/2020", "01/05/2020", "1 May 2020"])
    check("25/01/2020", ["2020-01-25"], ["2020-01-26"])


def test_other_hedges_are_wrong(check):
    for answer in ("yes", "no"):
        check(answer, wrong=["Yes or no.", "Yes and no.", "yes/no", "It is not possible to determine that."])
    check("red", wrong=["Red or blue.", "It is blue or it is red."])
    check("42", wrong=["The answer is not 42.", "The answer is more than 42.", "\\boxed{42 or more}"])


def test_what_only_looks_like_a_hedge_is_right(check):
    check("0.5", ["The answer is 0.5 or 1/2.", "\\boxed{0.5} or \\boxed{0.5}"])
    check("x=2 or x=3", ["\\boxed{x=3 \\text{ or } x=2}"], ["\\boxed{x=2}"])
    check({"choices": ["x", "y", "A or B"], "answer": "C"}, ["A or B", "C. A or B"])
    check({"choices": FRUIT, "answer": "B"}, ["B, A is wrong.", "The answer is B, and A is too red."])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("McDonald\u2019s", ["McDonald\u2019s", "McDonald's", "It is McDonald\u2019s."], ["Wendy\u2019s"]),
        ("\u22125", ["\u22125", "-5", "\\boxed{-5}"], ["5"]),
        (0.00005, ["0.00005", "5e-5", "\\boxed{5 \\times 10^{-5}}"], ["0.00006", "5"]),
        ("1.5E-05", ["0.000015"], ["0.0000151", "1.5"]),
        (unicodedata.normalize("NFD", "café"), ["café", "Café."], ["cafe"]),
        ("北京", ["北京。", "答案是北京。"], ["南京。"]),
        ("1234,5", ["1234.5", "It is 1234,5.", "1,234.5"], ["12345"]),
        ("12 000", ["12000", "12,000", "It is 12\u202f000."], ["12"]),
        ("\uff14\uff12", ["42"], ["24"]),
        ("10²", ["100"], ["102"]),
        ("1½", ["1.5", "\\boxed{1\\frac{1}{2}}"], ["5.5"]),
        ("1/3", ["0.333333", "0.3333333333333333"], ["0.33", "0.333334"]),
        ("C++", ["c++."], ["C", "C#"]),
        ("B-", ["B-."], ["B", "B+"]),
        ("vitamin A", ["Vitamin A."], ["vitamin"]),
    ],
)
def test_spellings_of_one_answer(check, answer, right, wrong):
    check(answer, right, wrong)


def test_votes_are_compared_in_one_unicode_form(check):
    check({"answers": ["McDonald\u2019s"] * 10}, ["McDonald\u2019s", "McDonald's"], ["Wendy's"])
    check({"answers": ["北京"] * 10}, ["北京。"])


def test_the_final_answer_beats_an_intermediate_one(check):
    check(
        {"choices": FRUIT, "answer": "D"},
        [
            "First \\boxed{12}.\nAnswer: D",
            "\\boxed{A} was my guess. The final answer is D.",
            "所以答案是D。",
            "\\boxed{3}, so option D",
        ],
        ["Answer: D\nNo, \\boxed{A}"],
    )
    remarks = ["The answer is based on 3 steps.", "This answer is correct.", "The answer is approximately 40."]
    remarks += ["So the answer is forty-two.", "Let me check the answer: 6 times 7."]
    check("red", ["\\boxed{red}. The answer is clear.", "\\boxed{blue}?\nFinal answer: red"])
    check("1/3", ["\\boxed{\\frac{1}{3}}, so the answer is 0.33."], ["\\boxed{\\frac{1}{3}}, so the answer is 0.67."])
    right = ["One side is \\boxed{7}, so the answer is 42.", *(f"\\boxed{{42}}\n{remark}" for remark in remarks)]
    check("42", right, ["\\boxed{42} is the area. The answer is 21.", "<answer>42</answer><answer>21</answer>"])


def test_a_letter_in_any_font(check):
    fonts = ["\\mbox{B}", "\\textit{B}", "\\mathbf{(B)}", "\\textbf{\\text{B}}", "\\text { B }"]
    check({"choices": FRUIT, "answer": "B"}, [f"\\boxed{{{font}}}" for font in fonts], ["\\boxed{\\mbox{C}}"])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Volume $=36 \\mathrm{~cm}^{3}$", ["36", "36 \\text{ cm}^3", "V = 36"], ["3", "37", "36 \\text{ m}^3"]),
        ("Area $=\\frac{9 \\pi}{4} \\mathrm{~m}^{2}$", ["2.25\\pi", "\\frac{9\\pi}{4} \\approx 7.07"], ["2.25"]),
        ("Total S.A. $=71.20$ units $^{2}$", ["71.2"], ["2"]),
        ("41.5 metres", ["41.5"], ["41"]),
        ("140 ^\\circ T", ["140", "140^\\circ"], ["40"]),
        ("$7=s$", ["7", "s=7"], ["8"]),
        ("$x=0$", ["0", "x = 0"], ["y=0"]),
        ("$y=2 x+1$", ["1+2x", "y-2x=1"], ["y=2x+2", "1"]),
        ("domain: [1,4] and range: [0,2]", ["domain: [1, 4] and range: [0, 2]"], ["domain: [1,5] and range: [0,2]"]),
    ],
)
def test_an_answer_with_a_name_and_a_unit(check, answer, right, wrong):
    right, wrong = ([f"So \\boxed{{{value}}}." for value in values] for values in (right, wrong))
    check(answer, [answer, f"The answer is {answer}", *right], wrong)


def test_an_answer_in_a_whole_sentence(check):
    counting = {"question": "How many bars are taller than 40?", "answer": "3"}
    check(counting, ["There are 3 bars taller than 40.", "Three bars are taller than 40."], ["It has 4 bars."])
    check(counting | {"answer": "40"}, wrong=["There are 3 bars taller than 40."])
    check({"question": "What is the value of f(0)?", "answer": "0"}, ["f(0) is 0."], ["The value of f(0) is 1."])
    check({"answer": "2"}, wrong=["I do not have enough information about these two people."])
    check({"choices": ["1", "3", "6"], "answer": "B"}, ["The length of AB is 3.0."], ["The length is 3.5."])
    comparing = {"question": "Is teal taller than plum?", "choices": ["yes", "no"]}
    asserted, denied = "In the chart, teal is taller than plum.", "Teal is not taller than plum."
    neither = ["Plum is taller than teal.", "To see whether teal is taller than plum, I need the image."]
    check(comparing | {"answer": "yes"}, [asserted], [denied, *neither])
    check(comparing | {"answer": "no"}, [denied], [asserted, neither[1]])


def test_a_refusal_or_an_echo_is_not_an_answer(check):
    row = {"question": "Is teal taller than plum?", "choices": ["yes", "no"]}
    replies = ["The text does not provide information on teal.", "The question is not clear.", "(C) yes\n(D) no"]
    for answer in ("yes", "no"):
        check(row | {"answer": answer}, wrong=[*replies, row["question"]])
    check({"choices": ["teal", "cannot be determined"], "answer": "B"}, ["For teal it cannot be determined."])


def test_a_number_is_read_whole(check):
    check({"choices": ["2", "3", "2√{3}"], "answer": "C"}, ["So the length of CD is 2√3."])
    check("1", ["So the answer is 1.</s>"])


def test_rounding_to_a_precision_is_exact(check):
    check({"answer": "2.68", "precision": 2}, ["2.675"], ["2.674"])


@pytest.mark.parametrize(
    "piece",
    [
        *("<answer>", "\\boxed{", "answer is ", " ", "\n", "$", "\\(", "[", "1 ", "1-", "1,", "A, ", "+", "1 or ", "*"),
        *("not ", "so ", "_1", "1^", " (1", '{"answer": "', "#### ", "one hundred ", "if the answer would be "),
    ],
)
def test_a_long_repetitive_reply_is_scored(ask, piece):
    """A model that loops must get a score, and no credit."""
    rows = [{"answer": answer} for answer in ("42", "red", "yes")] + [{"choices": FRUIT, "answer": "B"}]
    for question in ask(*rows):
        assert score_reply(question, f"So {piece * (10_000 // len(piece))} it ends", True).score == 0


def test_unclosed_answer_tags_take_linear_time(ask):
    """A search that began anew at each tag would not end within the hour."""
    assert (
        score_reply(*ask({"answer": "red"}), "<answer>" * 150_000 + "red</answer>" + "<answer>" * 150_000, True).score
        == 1
    )


def readings(question, replies):
    return {reply: score_reply(question, reply, True).answer for reply in replies}


@pytest.mark.parametrize(
    ("meaning", "replies"),
    [
        ("yes", ["There is.", "There's a dog on the grass.", "The image shows a park with a dog.\n\n**Yes**"]),
        (
            "yes",
            ["It is a park, not a street.\nYes", "Let me look. Yes, there is a dog.", "True", "That claim is true."],
        ),
        ("no", ["There are none.", "There is nothing like a dog here.", "There are zero dogs.", "Nope"]),
        ("no", ["I can't see a dog.", "No, I am not sure there ever was one.", "The statement is false."]),
        (None, ["There is a cat in the image.", "There are only cats.", "Not sure.", "No idea.", "It's not clear."]),
        (None, ["I'm not able to see images.", "Sorry, I can't assist with that.", "I can't be sure."]),
    ],
)
def test_what_a_reply_to_a_yes_or_no_question_means(ask, meaning, replies):
    (question,) = ask({"question": "Is there a dog in the image?", "answer": "yes"})
    assert readings(question, replies) == dict.fromkeys(replies, meaning)


def test_not_clear_answers_a_question_about_clarity(check):
    check({"question": "Is the water clear?", "answer": "no"}, ["It's not clear."])


@pytest.mark.parametrize(
    ("letter", "replies"),
    [
        ("C", ["Option A is too small, option B too large. So C.", "Option A is red. Option C matches. Thus, C."]),
        (
            "C",
            ["- **Option A**: red.\n- **Option B**: green.\n- **Option C**: yes.\n\nTherefore, option C is correct."],
        ),
        ("C", ["(A) red\n(B) green\n(C) matches\n\nSo the fruit is **(C) plum**.", "It is not an apple but a plum."]),
        ("B", ["(A) apple is incorrect. (B) pear is correct.", "- A: no\n- B: yes\nSo B.", "It's B."]),
        ("B", ["The answer is therefore B.", "The answer is most likely B.", "B. pear\nThe red one is A."]),
        ("B", ["\\boxed{B}\n\nNote: if it were red, the answer would be A.", "If we look, the answer would be B."]),
        ("B", ["The answer is B. The answer would be A if it were red.", "B. pear\nIf it were red, so it is not A."]),
        ("A", ["A. apple\nB. pear is wrong.", "Option A is correct, and option B is green."]),
        ("B", ["B\nSo the label is A."]),
        ("B or C", ["B (pear) or C (plum)"]),
        (None, ["It is not a pear.", "Option B is incorrect.", "So it is A or it is B.", "- A: red\n- B: green"]),
    ],
)
def test_an_option_that_is_only_discussed_is_not_chosen(ask, letter, replies):
    (question,) = ask({"choices": FRUIT, "answer": "A"})
    assert readings(question, replies) == dict.fromkeys(replies, letter)


def test_an_option_may_sound_like_a_rejection(check):
    check({"choices": ["yes", "no"], "answer": "B"}, ["B: no", "B - No."])
    check({"choices": ["red", "not red"], "answer": "B"}, ["It is not red."])
    check({"choices": ["fine", "too small"], "answer": "B"}, ["B: too small"])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("30 minutes", ["30", "30 min", "It takes 30 minutes."], ["30 hours", "It takes 30 hours in all."]),
        ("5 km", ["5 kilometres", "It is 5 in all."], ["5 meters", "5 miles", "It is \\(5\\) m."]),
        ("5 m", ["5 meters"], ["5 centimeters", "5 feet"]),
        ("42", ["42%", "forty-two"], ["\\boxed{42 \\text{ thousand}}", "\\boxed{42万}", "It isn't 42."]),
        ("3.5", [], ["3.5 million", "It is 3.5 million dollars."]),
        ("1.2 million", ["1,200,000", "It was about 1.2 million."], ["1.2", "1.2 billion"]),
        ("0.25", ["25%", "It is 25 percent."], ["0.25%", "25"]),
        ("25%", ["25", "0.25", "\\boxed{\\frac{1}{4}}"], ["0.25%", "2.5"]),
        ("3", [], ["The length is 2\\sqrt{3}.", "The angle is pi/3", "It is sqrt(3).", "It is \\frac{\\pi}{3} here"]),
        ("2\\sqrt{3}", ["The length is 2\\sqrt{3}.", "It is long (about 2√3 cm)."], ["The length is 2."]),
        ("2", [], ["forty-two", "two dozen", "two thirds"]),
        ("1", [], ["one hundred", "There are twenty-one."]),
        ("21", ["twenty-one", "There are twenty one."], ["twenty"]),
        ("2105", ["two thousand one hundred and five"], []),
        ("0.0000001", ["\\boxed{10^{-7}}", "\\boxed{\\frac{1}{10^7}}"], ["\\boxed{10^{-8}}", "\\frac{2}{10^7}"]),
        ("$R-r$", ["\\boxed{R - r}", "\\boxed{-r+R}"], ["$r-R$"]),
        ("R-r", [], ["r-R"]),
        ("\\frac{m}{M}", ["\\boxed{m/M}"], ["\\frac{M}{m}"]),
        ("2x+1", ["2X+1"], []),
        ("5/2020", ["It was in 5/2020."], ["10/4040"]),
        ("1/2000", ["0.0005"], []),
        ("10-20", ["It takes 10 to 20 years."], []),
    ],
)
def test_a_unit_a_factor_or_a_letters_case_changes_the_value(check, answer, right, wrong):
    check(answer, right, wrong)


def test_a_factor_that_the_question_names_goes_without_saying(check):
    check({"question": "How many, in millions?", "answer": "3.5"}, ["3.5 million"], ["3.5 billion"])
    check({"question": "What percentage is it?", "answer": "0.25"}, ["0.25%"])


def test_a_value_is_read_apart_from_its_reasons_and_its_markup(check):
    reasons = ["The answer is 12 because 12/3 = 4.", "The answer is 12, since x = 3 and y = 4."]
    reasons += ["Answer: 12 (3 \u00d7 4)", "Final Answer: 12 (approximately)", "Answer: 12 cm (rounded)"]
    check("12", reasons, ["Answer: 12 (x + 1)", "Answer: 12 (or 13)", "Answer: 12 (sqrt(2) + 1)"])
    marked = ["#### 42", "The value is 6 rows of 7.\n#### 42", "Answer: *42*", "_42_", "`42`", "Answer: 42 ✅"]
    marked += ["\\boxed{42\\text{个}}", "**42**\n\nExplanation: there are 6 rows of 7."]
    steps = ["Here's how to get the answer:\n\nStep 1: count 6 rows.\nStep 2: 6*7 = 42."]
    steps += ["Let's work out the answer:\n- 6 rows\n- 7 columns\nTotal: 42", "40\nWait, there are 42."]
    check("42", [*marked, *steps, "Multiply to get the answer: 42\nIt has 2 digits."])
    check("24", ["2*3*4", "2 * 3 * 4"])
    listed = "There are **4** dogs in the image:\n- 1 poodle\n- 3 pugs"
    check("4", [listed, "There are 2 breeds:\n- 1 poodle\n- 3 pugs\nSo there are 4."])


@pytest.mark.parametrize(
    "form",
    [
        "@<end_of_utterance>",
        "@<end_of_turn>",
        "So <|begin_of_box|>@<|end_of_box|>.",
        "◁think▷The answer is A or 7.◁/think▷@",
        "[THINK]The answer is A or 7.[/THINK]@",
        '{"answer": "@"}',
        '```json\n{"reason": "A is 7",\n "answer": "@", "confidence": 0.9}\n```',
    ],
)
def test_the_wrappers_of_other_models(check, form):
    for row, right, wrong in [({"choices": FRUIT, "answer": "B"}, "B", "C"), ("42", "42", "41"), ("red", "red", "tan")]:
        check(row, [form.replace("@", right)], [form.replace("@", wrong)])


def test_a_date_in_a_sentence(check):
    right = ["The date is January 5, 2020.", "It was taken on the 5th of January 2020, at noon."]
    wrong = ["The date is May 1, 2020.", "It is not January 5, 2020.", "It is 4 or 5 January 2020."]
    check("2020-01-05", right, [*wrong, "It ran from January 5, 2020 to May 1, 2020."])
    check("March 24, 2021", ["It is 2021-03-24."])
