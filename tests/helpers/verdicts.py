"""Builds verdicts from counts, with no model."""

from frism_jax.evaluate.verdict import Comparison, ScoredReplies, make_verdict


def replies(right, length=5, cut=0):
    """Returns replies of alternately `length - 1` and `length + 1` tokens, of which the first `cut` did not end."""
    indices = range(len(right))
    return ScoredReplies(right, [length + (-1) ** index for index in indices], [index >= cut for index in indices])


def comparison(vlm, merged, control=None):
    """Returns a comparison of independent questions, given which of them each model has right."""
    return Comparison(
        groups=[str(index) for index in range(len(vlm))],
        vlm=replies(vlm),
        merged=replies(merged, length=20, cut=3),
        control=None if control is None else replies(control),
    )


def first_right(count, of=100):
    return [index < count for index in range(of)]


def verdict_of(tasks, perception=(60, 60), has_labels=True, has_delta=False):
    """Returns the verdict on tasks of 100 problems, each given as `name: (teacher, vlm, merged[, control])`."""
    counts_by_model = zip(*(counts for _, *counts in tasks.values()), strict=True)
    skill = comparison(*([right for count in counts for right in first_right(count)] for counts in counts_by_model))
    names = [name for name in tasks for _ in range(100)]
    teachers = {name: teacher for name, (teacher, *_) in tasks.items()}
    seen = comparison(*map(first_right, perception)) if perception else comparison([], [])
    return make_verdict(skill, names, teachers, seen, has_labels=has_labels, has_delta=has_delta)
