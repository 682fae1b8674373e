"""Runs a model on episodes. One prefill gives each member's hidden states at every layer, and starts the reply.

The members of an episode are its examples and its query: images or, in Winoground, captions.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from conversion import hosts
from frism_jax.cache import Entry
from frism_jax.data.episodes import Episode, parse_bare_label, parse_label
from frism_jax.evaluate.runner import DEFAULT_MAX_REPLY_TOKENS, Evaluator
from frism_jax.inference.prompts import encode_prompts
from frism_jax.methods.lsc import contrastive
from frism_jax.processing.batching import Prompt
from frism_jax.processing.chat import common_prefix_length
from frism_jax.recipes import DiagnoseRecipe
from frism_jax.training.teacher import cached_answers

_DIRECT_ANSWER_TOKENS = 16
_STEP_BY_STEP_TOKENS = 512
_PLACEHOLDER_CAPTION = "¤"

MemberStates = Float[np.ndarray, "layers members width"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a model made of one episode.

    Attributes:
        margins: `contrastive.margin` at each block's input, and then at the final hidden states. For an image, the
            first block's input is the projector's output.
        stopped: Whether the reply ended with a stop token.
        answer: Whether the reply calls the query positive, or None if it names no single label.
        entry: The cache entry that holds the hidden states.
        sides: Each member's `Side`.
    """

    episode: Episode
    margins: Sequence[float]
    reply: str
    stopped: bool
    answer: bool | None
    entry: Entry
    sides: Sequence[int]

    def states(self) -> MemberStates:
        """Returns the hidden states at each layer, averaged over each member's tokens."""
        return _read_states(self.entry, len(self.sides))

    @property
    def correct(self) -> dict[str, bool]:
        """Whether each of the three measures is right. A tie is wrong, and so is a reply without an answer."""
        return {
            "ceiling": self.margins[0] > 0,
            "final": self.margins[-1] > 0,
            "generative": self.answer == self.episode.is_positive,
        }


def _read_states(entry: Entry, members: int) -> MemberStates:
    """Returns the cached states without those of the members that only pad the batch."""
    return entry.read("states")[:, :members]


def probe(evaluator: Evaluator, episodes: Sequence[Episode], settings: DiagnoseRecipe, label: str) -> list[Outcome]:
    """Returns each episode's outcome. `label` is the progress bar's title.

    A reply is cached as soon as it ends, so an interrupted run resumes.
    """
    model = evaluator.model
    stop_tokens = evaluator.chat.stop_tokens
    examples = [episode.example(settings, settings.step_by_step) for episode in episodes]
    prompts = encode_prompts(
        model, evaluator.chat, examples, evaluator.image_options, evaluator.cache, pool_images=settings.pool_images
    )
    prompts = [
        _mark_captions(evaluator, episode, prompt, settings) for episode, prompt in zip(episodes, prompts, strict=True)
    ]
    limit = _max_new_tokens(evaluator, settings)
    sampling = evaluator.decoding.sampling
    fingerprint = model.fingerprint  # Each reading of this property may hash arrays.
    entries = [
        evaluator.cache.entry("episodes", fingerprint, prompt.key, prompt.image_indices, limit, sampling)
        for prompt in prompts
    ]
    replies = cached_answers(lambda: model, prompts, entries, limit, stop_tokens, label, sampling, with_states=True)

    def margins_of(index: int) -> list[float]:
        sides = np.array(examples[index].sides)
        states = _read_states(entries[index], len(sides)).astype(np.float64)
        token_counts = np.equal.outer(np.arange(len(sides)), np.asarray(prompts[index].image_indices)).sum(axis=1)
        return contrastive.margin(states, sides, token_counts if settings.centroid == "tokens" else None).tolist()

    margins = hosts.map_over_hosts(lambda indices: [margins_of(index) for index in indices], range(len(episodes)))
    outcomes = []
    for index, episode in enumerate(episodes):
        reply = evaluator.decode(replies[index])
        stopped = replies[index][-1] in stop_tokens
        if settings.bare_prompt:
            answer = parse_bare_label(reply)
        else:
            answer = parse_label(evaluator.opening(prompts[index]) + reply, stopped, settings.step_by_step)
        outcomes.append(Outcome(episode, margins[index], reply, stopped, answer, entries[index], examples[index].sides))
    return outcomes


def _max_new_tokens(evaluator: Evaluator, settings: DiagnoseRecipe) -> int:
    if settings.max_new_tokens:
        return settings.max_new_tokens
    if evaluator.thinking_tags:
        return DEFAULT_MAX_REPLY_TOKENS
    return _STEP_BY_STEP_TOKENS if settings.step_by_step else _DIRECT_ANSWER_TOKENS


def _mark_captions(evaluator: Evaluator, episode: Episode, prompt: Prompt, settings: DiagnoseRecipe) -> Prompt:
    """Returns the prompt with each caption's tokens numbered as a further member, after its images.

    A caption's tokens are those that change when it is replaced. Captions follow the images, so their positions are
    counted from the end, where the expansion of image tokens does not shift them.
    """

    def tokenize(variant: Episode) -> list[int]:
        example = variant.example(settings, settings.step_by_step)
        return evaluator.chat.prompt_ids(example.question, len(example.images), image_prefixes=example.image_prefixes)

    member_indices = np.array(prompt.image_indices)
    soft_prompt = evaluator.model.soft
    text_end = len(prompt) - (len(soft_prompt.postfix) if soft_prompt else 0)
    for caption_index in range(len(episode.captions)):
        original = tokenize(episode)
        replaced = tokenize(episode.with_caption(caption_index, _PLACEHOLDER_CAPTION))
        common_prefix = common_prefix_length(original, replaced)
        common_suffix = common_prefix_length(original[::-1], replaced[::-1])
        member_indices[text_end - len(original) + common_prefix : text_end - common_suffix] = member_indices.max() + 1
    return dataclasses.replace(prompt, image_indices=member_indices)
