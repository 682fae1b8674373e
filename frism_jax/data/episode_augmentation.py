"""Changes episodes for a training: to make them easier to learn from, or, as a control, impossible."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Hashable, Sequence

from frism_jax.data.episodes import Episode, Member

COUNTERBALANCED_GROUP_SIZE = 4
"""The number of consecutive episodes that `counterbalanced` makes from one pair."""


def with_copied_queries(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Returns the episodes with each query replaced by a random example of the query's class."""
    copies = []
    for episode in episodes:
        same_class = episode.positives if episode.is_positive else episode.negatives
        copies.append(dataclasses.replace(episode, query=rng.choice(same_class)))
    return copies


def with_shuffled_labels(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Returns the episodes with their labels permuted, so that only the form of an answer can be learned."""
    labels = rng.sample([episode.is_positive for episode in episodes], len(episodes))
    return [dataclasses.replace(episode, is_positive=label) for episode, label in zip(episodes, labels, strict=True)]


def gathered_by_group(episodes: Sequence[Episode]) -> list[Episode]:
    """Returns the episodes in their order, except that each group is moved up to its first episode."""
    by_group = collections.defaultdict(list)
    for episode in episodes:
        by_group[episode.group].append(episode)
    return list(itertools.chain.from_iterable(by_group.values()))


def most_with_same_examples(episodes: Sequence[Episode]) -> int:
    """Returns the largest number of episodes that show the same examples in the same order."""
    return max(collections.Counter(map(_example_keys, episodes)).values())


def counterbalanced(episodes: Sequence[Episode], rng: random.Random) -> tuple[list[Episode], list[Episode]]:
    """Returns the episodes shuffled in groups of four that allow no shortcut, and the episodes that have no pair.

    A pair is a positive and a negative query with the same examples. Each episode is followed by its mirror, in which
    the positives and negatives are exchanged. So within a group neither an image nor the order of the examples
    predicts the label. Episodes without a pair are mirrored too, and come last, where they shift no group.
    """
    pairs, unpaired = _find_pairs(episodes)
    shuffled_pairs = rng.sample(pairs, len(pairs))
    shuffled_unpaired = rng.sample(unpaired, len(unpaired))
    with_mirrors = []
    for episode in itertools.chain(*shuffled_pairs, shuffled_unpaired):
        with_mirrors += [episode, _mirror(episode)]
    return with_mirrors, unpaired


def _find_pairs(episodes: Sequence[Episode]) -> tuple[list[tuple[Episode, Episode]], list[Episode]]:
    """Returns the pairs of episodes that have the same examples and opposite labels, and the episodes left over."""
    pairs = []
    waiting: dict[Hashable, list[Episode]] = collections.defaultdict(list)
    for episode in episodes:
        examples = _example_keys(episode)
        partners = waiting[examples, not episode.is_positive]
        if partners:
            pairs.append((partners.pop(), episode))
        else:
            waiting[examples, episode.is_positive].append(episode)
    return pairs, list(itertools.chain.from_iterable(waiting.values()))


def _example_keys(episode: Episode) -> Hashable:
    return _content_keys(episode.positives), _content_keys(episode.negatives)


def _content_keys(members: Sequence[Member]) -> tuple[str, ...]:
    return tuple(member if isinstance(member, str) else member.key for member in members)


def _mirror(episode: Episode) -> Episode:
    return dataclasses.replace(
        episode, positives=episode.negatives, negatives=episode.positives, is_positive=not episode.is_positive
    )
