"""Batches of answered prompts whose image features are already computed, sharded over a model's mesh."""

from collections.abc import Callable, Iterator, Sequence, Set

import jax
import jax.numpy as jnp

from frism_jax import progress
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import padded_batch_size, tokens_per_batch
from frism_jax.parallel.sharding import local_rows, shard_batch
from frism_jax.processing.batching import AnsweredPrompt, Batch, batches_by_length, bucket, sample_batch, stack_answered
from frism_jax.training.step import SplitBatch


def _sharded_batch(model: Model, items: Sequence[AnsweredPrompt], rows: int, length: int, answer_length: int) -> Batch:
    """Pads `items` to at least `rows` rows, as many as the mesh needs, and puts them on its devices."""
    config = model.config.decoder
    rows = padded_batch_size(rows, model.mesh)
    answer_length = min(answer_length, length)
    host_rows = local_rows(rows, model.mesh)
    batch = stack_answered(items, rows, length, answer_length, config.width, config.feature_width, host_rows)
    return shard_batch(batch, model.mesh)


def forward_batches(
    model: Model, items: Sequence[AnsweredPrompt], label: str, only: Set[int] | None = None
) -> Iterator[tuple[list[int], Batch]]:
    """Yields every item once, in batches of similar lengths, each with the indices of the items in its rows.

    `label` is the progress bar's title. With `only`, batches that hold none of those indices are skipped. The others
    are not regrouped, because a batch of another shape would round differently.
    """
    batches = batches_by_length([len(item) for item in items], tokens_per_batch(model.mesh))
    longest_answers: dict[int, int] = {}  # Batches of one length get one answer length too, and so one compilation.
    for indices, _, length in batches:
        longest_answer = max(len(items[index].answer) for index in indices)
        longest_answers[length] = max(longest_answers.get(length, 0), longest_answer)
    if only is not None:
        batches = [(indices, rows, length) for indices, rows, length in batches if not only.isdisjoint(indices)]
    for indices, rows, length in progress.track(batches, label):
        members = [items[index] for index in indices]
        yield indices, _sharded_batch(model, members, rows, length, longest_answers[length])


def training_batches(
    model: Model, sets: Sequence[Sequence[AnsweredPrompt]], size: int, seed: int, parts: int = 1
) -> Callable[[int], Batch]:
    """Returns a function from a step to its batch, which has `size` rows from each of `sets`.

    The batch is padded so that it can be split into `parts` microbatches.
    """
    all_items = [item for items in sets for item in items]
    longest = max(len(item) for item in all_items)
    answer_length = max(len(item.answer) for item in all_items)

    def batch_at(step: int) -> Batch:
        sampled = [item for items in sets for item in sample_batch(items, size, step, seed)]
        rows = padded_batch_size(len(sampled), model.mesh, parts)
        length = bucket(max(len(item) for item in sampled), longest)
        return _sharded_batch(model, sampled, rows, length, answer_length)

    return batch_at


def split_into_microbatches(count: int) -> SplitBatch | None:
    """Returns the function that splits a batch for gradient accumulation, or None if `count` is 1.

    Each microbatch takes every `count`-th row, and so the same number of rows from each device. Its `token_counts`
    are the means over all microbatches, so that the mean of their losses is the whole batch's loss.
    """

    def split(batch: Batch) -> Batch:
        microbatches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        mean_token_counts = jnp.stack([batch.distilled.sum(), batch.imitated.sum()]) / count
        return microbatches._replace(token_counts=jnp.tile(mean_token_counts, (count, 1)))

    return split if count > 1 else None
