"""A pilot: how many examples does SmolVLM's tower need before the question chooses what its pooled token says?

The language model would take most of the time, so a frozen linear layer reads the token in its place. A scene has
four random shapes in four colours, and a question asks which shape has a colour. The layer does not see the question,
so without conditioning it can at best name the scene's commonest shape. Only validation scenes are scored.
"""

import operator
import random
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from jaxtyping import Array, Float, Int
from PIL import Image
from scipy import linalg

import frism_jax
from benchmarks.smolvlm import cpu_precision, smolvlm_at_resolution
from benchmarks.tables import print_header, print_row
from conversion.names import Tree
from conversion.source import locate
from frism_jax.cli.running import running
from frism_jax.data.synthetic import drawing
from frism_jax.methods.igvlm import adapter as igvlm
from frism_jax.methods.igvlm.initialization import initial_adapter_params
from frism_jax.methods.igvlm.options import IGVLMOptions, IGVLMSources
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.methods.igvlm.training import IGVLMPipeline
from frism_jax.methods.training_methods import train_recipe_class
from frism_jax.recipes import make_recipe, parse_setting
from frism_jax.training import tuning
from frism_jax.training.step import make_trainer

_SIDE = 128
"""At this size SmolVLM has one token for each quadrant."""
_COLOURS = tuple(drawing.COLOURS)[:4]
_QUESTIONS = [f"Which shape is {colour}?" for colour in _COLOURS]
_RECIPE = {
    "blocks": 2,
    "pool_tokens": True,
    "steps": 300,
    "batch_size": 32,
    "learning_rate": 3e-5,
    "modulation_learning_rate": 1e-4,
    "hold": 0.7,
}
_VALIDATION_SCENES = 64
_REPORTS = 4
_ENCODING_BATCH = 8
_READOUT_GAIN = 2


def _draw_scene(name: str) -> tuple[Float[np.ndarray, "3 side side"], list[int], list[int]]:
    """Returns the normalised pixels, the shape in each quadrant, and the shape of each colour."""
    rng = random.Random(name)
    image, draw = drawing.new_canvas(rng)
    shapes = rng.choices(range(len(drawing.ALL_SHAPES)), k=len(_COLOURS))
    colours = rng.sample(_COLOURS, len(_COLOURS))
    for quadrant, (shape, colour) in enumerate(zip(shapes, colours, strict=True)):
        y, x = (drawing.jitter(rng, drawing.CENTRE * half + drawing.CENTRE // 2, 24) for half in divmod(quadrant, 2))
        drawing.draw_shape(draw, drawing.ALL_SHAPES[shape], colour, x, y, rng.randint(60, 90))
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), np.float32)
    return np.moveaxis(pixels, -1, 0) / 127.5 - 1, shapes, [shapes[colours.index(colour)] for colour in _COLOURS]


def _encode_scenes(
    model: frism_jax.Model, options: IGVLMOptions, split: str, count: int
) -> tuple[igvlm.StaticBranch, Int[np.ndarray, "scenes quadrants"], Int[np.ndarray, "scenes colours"]]:
    """Returns the frozen branch's states, and the shapes by quadrant and by colour."""
    scenes = [_draw_scene(f"{split}/{index}") for index in range(count)]
    pixels, by_quadrant, by_colour = map(np.stack, zip(*scenes, strict=True))
    parts = [
        igvlm.run_static_branch(model.module, options, model.params, pixels[start : start + _ENCODING_BATCH])
        for start in range(0, count, _ENCODING_BATCH)
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), by_quadrant, by_colour


def _fit_readout(
    tokens: Float[np.ndarray, "tokens width"], shapes: Int[np.ndarray, " tokens"]
) -> tuple[Float[np.ndarray, " width"], Float[np.ndarray, "width shapes"]]:
    """Returns the mean and the kernel of a ridge regression from a plain token to the shape in its quadrant."""
    mean = tokens.mean(axis=0)
    gram = (tokens - mean).T @ (tokens - mean)
    ridge = gram.diagonal().mean() * np.eye(len(gram))
    targets = np.eye(len(drawing.ALL_SHAPES))[shapes]
    return mean, _READOUT_GAIN * linalg.solve(gram + ridge, (tokens - mean).T @ targets, assume_a="pos")


def main(work: Path, scenes: int = 800, key: list[str] | None = None) -> None:
    """Trains the adapter on SCENES scenes, and prints its accuracy as it goes. Each KEY is a recipe's name=value."""
    with running(str(work / "cache")):
        stage = make_recipe(train_recipe_class(), _RECIPE | dict(parse_setting(setting) for setting in key or []))
        if stage.steps is None or stage.steps < _REPORTS:
            raise frism_jax.InputError(f"The accuracy is printed {_REPORTS} times. Set steps to at least that.")
        model = frism_jax.load(smolvlm_at_resolution(_SIDE, work), dtype=cpu_precision())
        text = TextModel.open(locate(IGVLMSources.text_encoder))
        adapter = igvlm.IGVLMAdapter({}, text.load(model.mesh, "float32"), text, stage.options(IGVLMOptions))
        instructions = jax.device_get(igvlm.encode_instructions(adapter, adapter.tokenize(_QUESTIONS)))
        trainable = {tuning.ADAPTER: initial_adapter_params(model.module, adapter, _QUESTIONS, stage.seed)}
        states, by_quadrant, answers = _encode_scenes(model, adapter.options, "train", scenes)
        new_states, _, new_answers = _encode_scenes(model, adapter.options, "validation", _VALIDATION_SCENES)
    tokens = np.asarray(model.module.apply({"params": model.params}, states.outputs, method="project"))
    mean, kernel = _fit_readout(tokens.reshape(by_quadrant.size, -1), by_quadrant.ravel())
    frozen = {part: params for part, params in model.params.items() if part != "decoder"}

    @jax.jit
    def logits_of(trainable: Tree, frozen: Tree, states: igvlm.StaticBranch, questions: Any) -> Array:
        conditioned = adapter.replace(params=trainable[tuning.ADAPTER], text_params={})
        features = jax.tree.map(lambda table: jnp.asarray(table)[questions], instructions)
        return (igvlm.project_branches(model.module, frozen, states, conditioned, features)[:, 0, 0] - mean) @ kernel

    def objective(trainable: Tree, frozen: Tree, batch: Any) -> tuple[Array, dict[str, Array]]:
        *inputs, labels = batch
        logits = logits_of(trainable, frozen, *inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), {}

    def validation_cells(trainable: Tree) -> list[str]:
        questions = [np.full(_VALIDATION_SCENES, question) for question in range(len(_QUESTIONS))]
        said = np.stack([logits_of(trainable, frozen, new_states, asked).argmax(axis=1) for asked in questions], axis=1)
        return [f"{100 * (guesses == new_answers).mean():.1f}" for guesses in (said, np.roll(said, 1, axis=1))]

    commonest = np.mean([np.bincount(shapes).max() / len(shapes) for shapes in new_answers])
    print(f"A scene's commonest shape is the answer to {commonest:.1%} of the questions.\n")
    print_header(("Examples", "Training loss", "Right, %", "With a wrong question, %"))
    optimizer = tuning.make_optimizer(stage, stage.steps, IGVLMPipeline(adapter).learning_rates(stage))
    trainer = make_trainer(objective, trainable, optimizer, model.mesh)
    state = trainer.start(trainable)
    rng = np.random.default_rng(stage.seed)
    interval = stage.steps // _REPORTS
    losses = []
    for step in range(1, stage.steps + 1):
        rows = rng.integers(scenes, size=stage.batch_size)
        asked = rng.integers(len(_QUESTIONS), size=stage.batch_size)
        batch = jax.tree.map(operator.itemgetter(rows), states), asked, answers[rows, asked]
        state, metrics = trainer.step(state, frozen, batch)
        losses.append(float(metrics["loss"]))
        if step % interval == 0:
            loss = np.mean(losses[-interval:])
            print_row([f"{step * stage.batch_size:,}", f"{loss:.2f}", *validation_cells(state[0])])


if __name__ == "__main__":
    typer.run(main)
