"""Computes a frozen model's answers and final hidden states once, and caches them on disk for distillation."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from conversion import hosts
from conversion.names import Tree
from frism_jax.cache import Cache, Entry, digest, missing_indices
from frism_jax.inference.generation import generate_tokens
from frism_jax.inference.sampling import Sampling
from frism_jax.models.decoder import Decoder
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch, Prompt
from frism_jax.training.batches import packed_forward_batches
from frism_jax.training.losses import answer_states

_STREAM_DIGITS = 7
"""This many hexadecimal digits fit an int32."""


def run_teacher(
    model: Model, prompts: Sequence[Prompt], limit: int, stop_tokens: Collection[int], cache: Cache
) -> list[AnsweredPrompt]:
    """Returns each prompt with the model's greedy answer of at most `limit` tokens, and its hidden states along it.

    The hidden states stay in the cache, and are read when a batch needs them. They are stored in place of the logits,
    which are larger by the ratio of the vocabulary to the width.
    """
    answers = greedy_answers(model, prompts, limit, stop_tokens, cache, "The VLM's answers")
    answered = [AnsweredPrompt(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    fingerprint = model.fingerprint  # Each reading of this property may hash arrays.
    entries = [cache.entry("states", fingerprint, item.prompt.key, item.answer) for item in answered]

    uncached = set(missing_indices(entries))
    bytes_per_token = model.params["decoder"]["embed"]["embedding"].dtype.itemsize * model.config.decoder.width
    cache.check_disk_space(bytes_per_token * sum(len(answers[index]) for index in uncached))
    for places, batch in packed_forward_batches(model, answered, "Teacher states", uncached):
        states = to_host(final_states(model.decoder, model.params["decoder"], batch))
        for index in hosts.items_of_this_host([index for index in places if index in uncached]):
            entries[index].write(states=states[places[index]])
    hosts.gather(None)  # A barrier: no host reads an entry before the host that writes it is done.

    return [
        AnsweredPrompt(item.prompt, item.answer, functools.partial(entry.read, "states"))
        for item, entry in zip(answered, entries, strict=True)
    ]


def greedy_answers(
    model: Model,
    prompts: Sequence[Prompt],
    limit: int,
    stop_tokens: Collection[int],
    cache: Cache,
    label: str,
) -> list[list[int]]:
    """Returns the model's greedy answer to each prompt, from the cache where possible."""
    entries = answer_entries(model.fingerprint, prompts, limit, stop_tokens, cache, None)
    return cached_answers(lambda: model, prompts, entries, limit, stop_tokens, label, None)


def answer_entries(
    fingerprint: str,
    prompts: Sequence[Prompt],
    limit: int,
    stop_tokens: Collection[int],
    cache: Cache,
    sampling: Sampling | None,
    seed: int = 0,
) -> list[Entry]:
    """Returns the cache entry for each prompt's answer from the model with this fingerprint."""
    # Plain greedy decoding adds nothing to the key, so None and `Sampling()` find the same entries.
    sampling_key = [] if sampling in (None, Sampling()) else [sampling]
    seed_key = [seed] if seed else []
    settings = (limit, sorted(stop_tokens), *sampling_key, *seed_key)
    return [cache.entry("answers", fingerprint, prompt.key, *settings) for prompt in prompts]


def cached_answers(
    load_model: Callable[[], Model],
    prompts: Sequence[Prompt],
    entries: Sequence[Entry],
    limit: int,
    stop_tokens: Collection[int],
    label: str,
    sampling: Sampling | None,
    with_states: bool = False,
    seed: int = 0,
) -> list[list[int]]:
    """Returns the answer in each prompt's cache entry, after generating those that are missing.

    `load_model` is called only if an answer is missing. Each answer is stored as soon as it ends, so an interrupted run
    resumes. `with_states` also stores, as `states`, the mean hidden states of each of the prompt's images.
    """
    uncached = missing_indices(entries)
    if uncached:
        # Every host takes part in generating every answer, and one of them writes it.
        written_by_this_host = set(hosts.items_of_this_host(range(len(entries))))
        pooled_states: dict[int, np.ndarray] = {}
        on_states = pooled_states.__setitem__ if with_states else None
        new_prompts = [prompts[index] for index in uncached]
        # A sample depends on its prompt, and not on which other answers the cache happens to have.
        streams = [int(digest(prompt.key)[:_STREAM_DIGITS], 16) for prompt in new_prompts]
        answers = generate_tokens(
            load_model(),
            new_prompts,
            limit,
            stop_tokens,
            label,
            sampling,
            seed,
            on_states=on_states,
            random_streams=streams,
        )
        for new_index, tokens in answers:
            extra_arrays = {"states": pooled_states.pop(new_index)} if with_states else {}
            index = uncached[new_index]
            if index in written_by_this_host:
                entries[index].write(tokens=tokens, **extra_arrays)

    def read_answers(local_entries: Sequence[Entry]) -> list[list[int]]:
        return [entry.read("tokens").tolist() for entry in local_entries]

    return hosts.map_over_hosts(read_answers, entries)


@functools.partial(jax.jit, static_argnames="decoder")
def final_states(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, "batch answer width"]:
    """Returns the final hidden state that predicts each answer token. This is `answer_states` as a jitted program."""
    return answer_states(decoder.bind({"params": params}), batch)
