"""Builds scored predictions."""

from frism_jax.evaluate import metrics
from frism_jax.evaluate.answers.scoring import score_reply


def marked(questions, replies):
    return [
        metrics.Prediction(q, r, [0], True, *score_reply(q, r, True)) for q, r in zip(questions, replies, strict=True)
    ]
