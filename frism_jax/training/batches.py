"""Batches of answered prompts, placed on a model's mesh."""

from collections.abc import Callable, Iterator, Sequence, Set

import jax
import jax.numpy as jnp

from frism_jax import progress
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import padded_batch_size, tokens_per_batch
from frism_jax.parallel.sharding import local_rows, shard_batch
from frism_jax.processing.batching import AnsweredPrompt, Batch, batches_by_length, bucket, sample_batch, stack_answered
from frism_jax.training.step import Split


def _place(model: Model, items: Sequence[AnsweredPrompt], rows: int, length: int, answer_length: int) -> Batch:
    rows, config = padded_batch_size(rows, model.mesh), model.config.decoder
    sizes = rows, length, min(answer_length, length), config.width, config.feature_width
    batch = stack_answered(items, *sizes, local_rows(rows, model.mesh))
    return shard_batch(batch, model.mesh)


def forward_batches(
    model: Model, items: Sequence[AnsweredPrompt], label: str, only: Set[int] | None = None
) -> Iterator[tuple[list[int], Batch]]:
    """Every item once, grouped by length, with the indices of each batch's rows.

    `only` keeps the batches that hold those items. They are not regrouped, as another shape would round otherwise.
    """
    batches = batches_by_length([len(item) for item in items], tokens_per_batch(model.mesh))
    answers: dict[int, int] = {}
    for indices, _, length in batches:
        answers[length] = max(answers.get(length, 0), *(len(items[index].answer) for index in indices))
    batches = [batch for batch in batches if only is None or not only.isdisjoint(batch[0])]
    for indices, rows, length in progress.track(batches, label):
        yield indices, _place(model, [items[index] for index in indices], rows, length, answers[length])


def training_batches(
    model: Model, sets: Sequence[Sequence[AnsweredPrompt]], size: int, seed: int, parts: int = 1
) -> Callable[[int], Batch]:
    """A function from the step to its batch, which has `size` rows from each of `sets`."""
    longest = max(len(item) for items in sets for item in items)
    answer_length = max(len(item.answer) for items in sets for item in items)

    def batch_at(step: int) -> Batch:
        rows = [item for items in sets for item in sample_batch(items, size, step, seed)]
        return _place(
            model,
            rows,
            padded_batch_size(len(rows), model.mesh, parts),
            bucket(max(map(len, rows)), longest),
            answer_length,
        )

    return batch_at


def split_into_microbatches(count: int) -> Split | None:
    """For gradient accumulation. Each part takes every `count`-th row, and so as many from each device."""

    def split(batch: Batch) -> Batch:
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        tokens = jnp.stack([batch.distilled.sum(), batch.imitated.sum()]) / count
        return parts._replace(tokens=jnp.tile(tokens, (count, 1)))

    return split if count > 1 else None
