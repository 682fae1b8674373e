"""Scenes of 16 coloured letters, and a small vision tower that is pretrained to recognise them."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image, ImageDraw, ImageFont

from conversion.names import Tree
from frism_jax.data.synthetic.drawing import COLOURS
from frism_jax.models.vit import ViT, ViTConfig

LETTERS = "ABCEFHKLMOPSTVXZ"
QUESTIONS = tuple(f"What color is the letter {letter}?" for letter in LETTERS)
_GRID = 4
_CELL = 12
"""The side of a letter's cell, in pixels. The tower's patches are the cells."""
_SHIFTS = tuple((x, y) for x in (-1, 0, 1) for y in (-1, 0, 1))
_NOISE = 12
TOWER = ViTConfig(
    image_size=_GRID * _CELL,
    patch_size=_CELL,
    width=64,
    depth=2,
    heads=2,
    mlp_width=128,
    norm_epsilon=1e-6,
    activation="gelu_pytorch_tanh",
)
_PRETRAINING_BATCH = 16


class Scenes(NamedTuple):
    """Images in which each letter stands once, in a random cell and a random colour."""

    pixels: UInt8[np.ndarray, "scenes 3 size size"]
    letters: Int[np.ndarray, "scenes cells"]
    """The index of each cell's letter, row by row."""
    colours: Int[np.ndarray, "scenes cells"]


@functools.cache
def _cell_images() -> UInt8[np.ndarray, "letters colours shifts size size 3"]:
    """Draws every letter in every colour at every offset from its cell's centre."""
    font = ImageFont.load_default(_CELL)
    cells = np.zeros((len(LETTERS), len(COLOURS), len(_SHIFTS), _CELL, _CELL, 3), np.uint8)
    for letter, colour, shift in np.ndindex(cells.shape[:3]):
        image = Image.new("RGB", (_CELL, _CELL), (235, 235, 235))
        centre = tuple(np.add(_SHIFTS[shift], _CELL // 2))
        ImageDraw.Draw(image).text(centre, LETTERS[letter], list(COLOURS.values())[colour], font, anchor="mm")
        cells[letter, colour, shift] = np.asarray(image)
    return cells


def draw_scenes(count: int, rng: np.random.Generator) -> Scenes:
    """Returns random scenes. A letter's colour is independent of all else in its scene."""
    letters = rng.permuted(np.tile(np.arange(len(LETTERS)), (count, 1)), axis=1)
    colours = rng.integers(len(COLOURS), size=letters.shape)
    cells = _cell_images()[letters, colours, rng.integers(len(_SHIFTS), size=letters.shape)]
    by_row = cells.reshape(count, _GRID, _GRID, _CELL, _CELL, 3).transpose(0, 5, 1, 3, 2, 4)
    pixels = by_row.reshape(count, 3, _GRID * _CELL, _GRID * _CELL)
    return Scenes(pixels + rng.integers(_NOISE, size=pixels.shape, dtype=np.uint8) // 2, letters, colours)


def normalized(pixels: UInt8[np.ndarray, "scenes 3 size size"]) -> Float[np.ndarray, "scenes 3 size size"]:
    """Maps pixels to the range from -1 to 1, as SigLIP's processor does."""
    return pixels.astype(np.float32) / 127.5 - 1


class _PatchClassifier(nn.Module):
    """The tower, with linear heads that name each patch's letter and its colour."""

    @nn.compact
    def __call__(self, pixels: Array) -> tuple[Array, Array]:
        states, _ = ViT(TOWER, name="vision")(pixels)
        return nn.Dense(len(LETTERS))(states), nn.Dense(len(COLOURS))(states)


def pretrain_tower(steps: int = 400) -> tuple[Tree, float]:
    """Returns the tower's parameters, and the share of fresh patches whose letter and colour it names rightly.

    The tower sees no question, and no pooled token.
    """
    rng = np.random.default_rng(0)
    classifier = _PatchClassifier()
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 5e-3, 20, steps))

    def loss(variables: Tree, scenes: Scenes) -> tuple[Array, Array]:
        logits: Any = classifier.apply(variables, scenes.pixels)
        letter_logits, colour_logits = logits
        letter_loss = optax.softmax_cross_entropy_with_integer_labels(letter_logits, scenes.letters)
        colour_loss = optax.softmax_cross_entropy_with_integer_labels(colour_logits, scenes.colours)
        is_right = (letter_logits.argmax(-1) == scenes.letters) & (colour_logits.argmax(-1) == scenes.colours)
        return (letter_loss + colour_loss).mean(), is_right.mean()

    @jax.jit
    def step(variables: Tree, state: optax.OptState, scenes: Scenes) -> tuple[Tree, optax.OptState, Array]:
        gradients, accuracy = jax.grad(loss, has_aux=True)(variables, scenes)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state, accuracy

    variables = jax.jit(classifier.init)(jax.random.key(0), TOWER.dummy_input())
    state = jax.jit(optimizer.init)(variables)
    accuracies = []
    for _ in range(steps):
        scenes = draw_scenes(_PRETRAINING_BATCH, rng)
        variables, state, accuracy = step(variables, state, scenes._replace(pixels=normalized(scenes.pixels)))
        accuracies.append(accuracy)
    return variables["params"]["vision"], float(np.mean(accuracies[-steps // 10 :]))
