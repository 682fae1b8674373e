"""Training on episodes as a method of `frism train`: the model learns each query's label."""

import random

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data import episode_augmentation
from frism_jax.data.episode_readers import DEFAULT_SHOTS, read_episodes
from frism_jax.data.example import Example
from frism_jax.methods.lsc.contrastive import combined_loss
from frism_jax.methods.lsc.options import LSCOptions
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.method import AssumedExample, Batching, Loss, TrainingMethod

_LABEL_TOKENS = 8
"""An answer is one label, which with its stop token has at most this many tokens."""


class LSCTraining(TrainingMethod):
    """The paper's remedies for an alignment gap: a soft prompt or a LoRA, with an optional contrastive loss."""

    def check_recipe(self, stage: TrainRecipe, is_selected: bool) -> None:
        """Refuses keys that need episodes under another method, and combinations that cannot work."""
        options = stage.options(LSCOptions)
        if not is_selected:
            if options.contrastive:
                raise InputError("The contrastive loss needs episodes. Set method: lsc, or leave out contrastive.")
            for key in ("copy_query", "counterbalance", "queries", "shuffle_labels", "pool_images", "bare_prompt"):
                if key in stage.changed_keys():
                    raise InputError(f"{key} needs episodes. Set method: lsc, or leave it out.")
        group_size = episode_augmentation.COUNTERBALANCED_GROUP_SIZE
        if options.counterbalance and stage.batch_size % group_size:
            raise InputError(
                f"A counterbalanced batch holds groups of {group_size} episodes. Make batch_size a multiple of "
                f"{group_size}, or set counterbalance=false."
            )
        if options.queries > 1 and options.queries % 2:
            raise InputError(f"Half of the {options.queries} queries must be positive. Make queries even.")
        if stage.batch_size % _group_size(options):
            raise InputError(
                f"A batch holds whole groups of {_group_size(options)} episodes with the same example images. Make "
                "batch_size a multiple of that, or lower queries."
            )
        if stage.pool_images and (stage.tower_tuning != "frozen" or stage.train_projector):
            raise InputError("Pooled images are encoded once, so their tower and projector cannot be tuned. Drop one.")
        if options.contrastive and not stage.changes_prompt_states:
            raise InputError("A postfix cannot change the images' states, so contrastive has no effect. Leave it out.")

    def read_examples(self, stage: TrainRecipe) -> list[Example]:
        """Returns one example for each episode, after the changes that the stage's `LSCOptions` ask for."""
        options = stage.options(LSCOptions)
        episodes = read_episodes(stage, stage.seed, _queries(options))
        sharing = episode_augmentation.most_with_same_examples(episodes)
        if sharing < options.queries:
            progress.warn(
                f"queries is {options.queries}, but at most {sharing} of the episodes of {stage.data} have the same "
                "examples. So it saves less time than it should, and mixes the batches less. Lower queries."
            )
        if any(episode.captions for episode in episodes):
            if options.contrastive:
                raise InputError(f"The contrastive loss compares images, but {stage.data} has captions. Leave it out.")
            if options.copy_query:
                raise InputError(f"copy_query repeats an image, but {stage.data} has captions. Set copy_query=false.")
        rng = random.Random(stage.seed)
        if options.copy_query:
            episodes = episode_augmentation.with_copied_queries(episodes, rng)
        if options.counterbalance:
            episodes, unpaired = episode_augmentation.counterbalanced(episodes, rng)
            if unpaired:
                progress.warn(
                    f"{len(unpaired)} episodes, such as {unpaired[0].origin}, share their examples with no query of "
                    "the other side. They are mirrored, but their batches are not fully balanced."
                )
        if options.queries > 1:
            episodes = episode_augmentation.gathered_by_group(episodes)
        if options.shuffle_labels:
            episodes = episode_augmentation.with_shuffled_labels(episodes, rng)
        return [episode.example(stage) for episode in episodes]

    def batching(self, stage: TrainRecipe) -> Batching:
        """Keeps episodes with the same examples together, and asks for the labels that the contrastive loss reads."""
        options = stage.options(LSCOptions)
        may_pack = options.queries > 1 or not options.contrastive
        return Batching(_group_size(options), with_episode_labels=options.contrastive > 0, may_pack=may_pack)

    def loss(self, stage: TrainRecipe) -> Loss | None:
        """Returns the paper's combined loss if `contrastive` is set."""
        weight = stage.options(LSCOptions).contrastive
        return combined_loss(weight, stage.batch_size, stage.accumulate, stage.centroid) if weight else None

    def assumed_example(self, stage: TrainRecipe, length: int) -> AssumedExample:
        """Returns the size of an episode: `shots` images on each side and the query, answered by a label."""
        return AssumedExample(answer_length=min(_LABEL_TOKENS, length), images=2 * (stage.shots or DEFAULT_SHOTS) + 1)


def _queries(options: LSCOptions) -> int:
    """Returns how many drawn episodes share their examples. Counterbalancing needs a pair at least."""
    return max(options.queries, 2 if options.counterbalance else 1)


def _group_size(options: LSCOptions) -> int:
    """Returns how many episodes show the same example images, counting their mirrors."""
    return _queries(options) * (2 if options.counterbalance else 1)
