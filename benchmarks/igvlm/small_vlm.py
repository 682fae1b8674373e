"""Trains and scores a small VLM on the scenes of letters, with the pipeline, loss and step of `frism train`.

Only the data loader is not the command's. Tokenising and decoding an example would take longer than training on it, so
batches are gathered from arrays. Each letter and each colour is one token.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Bool, Int

from benchmarks.igvlm import letters
from conversion.names import Tree
from conversion.source import locate
from frism_jax.cache import Cache
from frism_jax.data.synthetic.drawing import COLOURS
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, StaticBranch, encode_instructions
from frism_jax.methods.igvlm.initialization import initial_adapter_params
from frism_jax.methods.igvlm.options import IGVLMOptions, IGVLMSources
from frism_jax.methods.igvlm.text_encoder import TextFeatures, TextModel
from frism_jax.methods.igvlm.training import IGVLMPipeline
from frism_jax.methods.training_methods import train_recipe_class
from frism_jax.models.decoder import DecoderConfig
from frism_jax.models.families.llava import Llava
from frism_jax.models.family import ModelConfig
from frism_jax.nn import rope
from frism_jax.parallel.mesh import make_mesh
from frism_jax.processing.batching import AnsweredPrompt, Batch, Prompt, stack_answered
from frism_jax.recipes import make_recipe
from frism_jax.training import tuning
from frism_jax.training.image_pipeline import ImageBatch
from frism_jax.training.step import make_trainer

_FIRST_COLOUR_TOKEN = len(letters.LETTERS)
_IMAGE_TOKEN = _FIRST_COLOUR_TOKEN + len(COLOURS)
_DECODER = DecoderConfig(
    vocab_size=_IMAGE_TOKEN + 1,
    width=32,
    depth=2,
    heads=2,
    kv_heads=2,
    head_size=16,
    mlp_width=128,
    max_length=64,
    rope=rope.Rope(tuple(rope.frequencies(16, 10_000.0))),
    norm_epsilon=1e-6,
)
_MODULE = Llava(ModelConfig(_DECODER, letters.TOWER, _IMAGE_TOKEN))
_SCORING_BATCH = 500


class Questions(NamedTuple):
    """Questions about scenes, as indices."""

    scenes: Int[np.ndarray, " questions"]
    asked: Int[np.ndarray, " questions"]
    """The letter that the language model is asked about."""
    instructed: Int[np.ndarray, " questions"]
    """The letter whose question conditions the tower. It differs from `asked` only in a control."""
    answers: Int[np.ndarray, " questions"]

    @classmethod
    def about(cls, scenes: letters.Scenes, indices: np.ndarray, cells: np.ndarray) -> "Questions":
        """Returns the questions about the letters in these cells of the scenes that have these indices."""
        asked = scenes.letters[indices, cells]
        return cls(indices, asked, asked, scenes.colours[indices, cells])


class Frozen(NamedTuple):
    """The pretrained parts, which all runs share."""

    tower: Tree
    text: TextModel
    text_params: Tree
    instructions: Sequence[str] = letters.QUESTIONS
    """What the text encoder reads for each letter."""


def load_frozen(cache: Cache) -> tuple[Frozen, float]:
    """Returns SigLIP's text encoder and the tower, with the tower's accuracy on its pretraining task."""
    entry = cache.entry("letters", letters.TOWER)
    if not entry.exists():
        tower, accuracy = letters.pretrain_tower()
        entry.write(accuracy=accuracy, **traverse_util.flatten_dict(tower, sep="/"))
    arrays = entry.read_all()
    accuracy = float(arrays.pop("accuracy"))
    text = TextModel.open(locate(IGVLMSources.text_encoder))
    return Frozen(traverse_util.unflatten_dict(arrays, sep="/"), text, text.load(make_mesh(), "float32")), accuracy


_init_model = jax.jit(functools.partial(_MODULE.init, method="touch_all"))


class SmallVLM:
    """One arm of the experiment, which `keys` describe as a recipe would. Its step is compiled once for all seeds."""

    def __init__(self, frozen: Frozen, keys: dict[str, Any]) -> None:
        self._stage = make_recipe(train_recipe_class(), {"llm_tuning": "full", "train_projector": True, **keys})
        self._instructions = frozen.instructions
        self._tower = jax.device_put(frozen.tower)
        self._adapter = IGVLMAdapter({}, frozen.text_params, frozen.text, self._stage.options(IGVLMOptions))
        self._pipeline = IGVLMPipeline(self._adapter)
        features = encode_instructions(self._adapter, self._adapter.tokenize(frozen.instructions))
        length = int(features.visible.sum(axis=1).max())  # The adapter attends to no padding.
        self._text = TextFeatures(features.states[:, :length], features.visible[:, :length], features.pooled)
        self._predict = jax.jit(self._predicted_tokens)
        self._trainer: Any = None

    def run_tower(self, scenes: letters.Scenes) -> StaticBranch:
        """Returns the frozen branch's states for all scenes, as `cache_tower` keeps them."""
        params = {"vision": self._tower}
        parts = [
            self._pipeline.run_tower(_MODULE, params, letters.normalized(scenes.pixels[start : start + _SCORING_BATCH]))
            for start in range(0, len(scenes.pixels), _SCORING_BATCH)
        ]
        return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts))

    def _batch(self, tower_outputs: StaticBranch, text: TextFeatures, questions: Questions) -> Batch:
        """Returns rows that hold a scene's image tokens and then the asked letter, with the colour as their answer."""
        patches = 1 if self._adapter.options.pool_tokens else len(letters.LETTERS)
        image_tokens = patches * self._adapter.tokens_per_tower_token
        placeholders = np.full(image_tokens + 1, _IMAGE_TOKEN)
        row = AnsweredPrompt(Prompt(placeholders, np.arange(len(placeholders)) < image_tokens), [0])
        rows = len(questions.scenes)
        batch = stack_answered([row] * rows, rows, len(row), 1, 1, 1)
        images = ImageBatch(
            pixels=None,
            tower_outputs=jax.tree.map(lambda states: states[questions.scenes, None], tower_outputs),
            feature_indices=np.tile(np.arange(len(row)) % image_tokens, (rows, 1)),
            conditioning=jax.tree.map(operator.itemgetter(questions.instructed), text),
        )
        token_ids = jnp.asarray(batch.inputs.token_ids).at[:, -1].set(questions.asked)
        labels = _FIRST_COLOUR_TOKEN + questions.answers[:, None]
        return batch._replace(inputs=batch.inputs._replace(token_ids=token_ids), labels=labels, images=images)

    def train(self, scenes: letters.Scenes, tower_outputs: StaticBranch, seed: int) -> Tree:
        """Returns the trained parameters. `seed` draws the start and the order of the data."""
        stage = self._stage
        assert stage.steps, "Questions are drawn without end, so the keys must give the steps."
        params = _init_model(jax.random.key(seed))["params"] | {"vision": self._tower}
        adapter_params = initial_adapter_params(_MODULE, self._adapter, self._instructions, seed)
        trainable = tuning.init_trainable(params, adapter_params, None, stage, jax.random.key(seed))
        objective = tuning.make_objective(_MODULE, stage, self._pipeline)
        adapter = self._adapter.replace(text_params={})

        def gathering_objective(trainable: Tree, frozen: Any, questions: Questions) -> Any:
            params, tower_outputs, text = frozen
            return objective(trainable, (params, adapter), self._batch(tower_outputs, text, questions))

        if self._trainer is None:
            optimizer = tuning.make_optimizer(stage, stage.steps, self._pipeline.learning_rates(stage))
            self._trainer = make_trainer(gathering_objective, trainable, optimizer, make_mesh())
        state = self._trainer.start(trainable)
        rng = np.random.default_rng(seed)
        for _ in range(stage.steps):
            indices = rng.integers(len(scenes.pixels), size=stage.batch_size)
            cells = rng.integers(len(letters.LETTERS), size=stage.batch_size)
            questions = Questions.about(scenes, indices, cells)
            state, _ = self._trainer.step(state, (params, tower_outputs, self._text), questions)
        return state[0]

    def _predicted_tokens(self, trained: Tree, tower_outputs: StaticBranch, questions: Questions) -> Array:
        params = trained[tuning.WEIGHTS] | {"vision": self._tower}
        batch = self._batch(tower_outputs, self._text, questions)
        adapter = self._adapter.replace(params=trained[tuning.ADAPTER], text_params={})
        features = self._pipeline.features(_MODULE, params, batch.images, adapter)
        logits: Any = _MODULE.apply({"params": params}, batch.inputs._replace(image_features=features))
        return logits[:, -1].argmax(axis=-1)

    def score(self, trained: Tree, tower_outputs: StaticBranch, questions: Questions) -> Bool[np.ndarray, " questions"]:
        """Returns for which questions the likeliest token of the whole vocabulary is the right colour."""
        predicted = []
        for start in range(0, len(questions.scenes), _SCORING_BATCH):
            part = jax.tree.map(operator.itemgetter(slice(start, start + _SCORING_BATCH)), questions)
            predicted.append(self._predict(trained, tower_outputs, part))
        return np.concatenate(predicted) == _FIRST_COLOUR_TOKEN + questions.answers
