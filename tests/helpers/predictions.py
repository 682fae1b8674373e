"""Builds scored predictions."""

from frism_jax.evaluate import metrics
from frism_jax.evaluate.scoring import mark


def marked(questions, replies):
    return [metrics.Prediction(q, r, [0], True, *mark(q, r, True)) for q, r in zip(questions, replies, strict=True)]
