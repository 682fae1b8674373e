"""Reads the answer out of a model's reply and scores it, by rules and without a judge model.

`scoring.score_reply` is the entry point. It takes these steps, in this order:

1. `markup` removes the thinking, special tokens, answer tags and Markdown.
2. `extraction` lists the spans of the reply that may hold its answer, the likeliest first.
3. A reader for the question's kind takes the answer from the first span that has one: `multiple_choice` an option (with
   `option_reasoning` for replies that discuss several), `quantities` a number or a formula, and `sentence_answers` a
   yes or a no. These readers never see the reference answer.
4. The answer is compared with the reference answers: by `equivalence` for numbers and formulas, by `words` for text and
   dates, and by `vqa` for the votes of several annotators.

The steps share `sentences`, `latex`, `numerals` (numbers in words), `exact_numbers` and `units`.

A hedge is a reply that offers several answers, such as "31 or 32". The readers return all of its parts, so that it
scores as wrong even if one of them is correct.

Replies can be long and repetitive, so a pattern that sees a whole reply must take linear time. That is the reason for
bounded repeats such as `{1,400}`. Each pattern comes with an example of what it matches.
"""
