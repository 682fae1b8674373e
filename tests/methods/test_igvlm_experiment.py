"""The data, the smaller tiles and the wrong-question control of the iGVLM experiments on SmolVLM."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import frism_jax
from benchmarks import smolvlm
from benchmarks.igvlm import arms
from benchmarks.igvlm.colours import write_colour_questions
from frism_jax.data.question_readers import read_questions
from frism_jax.data.synthetic.drawing import COLOURS
from frism_jax.recipes import Benchmark
from tests.helpers import igvlm_reference, oracle, tiny

SHARE_OF_BOUNDING_BOX = {"square": 1, "circle": np.pi / 4, "cross": 5 / 9, "triangle": 1 / 2}


def test_the_pixels_of_each_answers_colour_form_the_shape_in_the_question(tmp_path):
    rows = json.loads(Path(write_colour_questions(tmp_path, "test", scenes=10, shapes=4)).read_text())
    assert len(rows) == 40
    for row in rows:
        pixels = np.asarray(Image.open(tmp_path / row["image"]))
        ys, xs = np.nonzero((pixels == COLOURS[row["answer"]]).all(axis=-1))
        share = len(xs) / ((np.ptp(xs) + 1) * (np.ptp(ys) + 1))
        shape = row["question"].split()[-1].rstrip("?")
        assert share == pytest.approx(SHARE_OF_BOUNDING_BOX[shape], abs=0.02)


def test_the_splits_share_no_image(tmp_path):
    for split in ("train", "validation", "test"):
        write_colour_questions(tmp_path, split, scenes=5, shapes=4)
    assert len({path.read_bytes() for path in tmp_path.glob("*.png")}) == 15


def test_the_control_changes_only_the_question_that_the_tower_gets(vlms, encoders, tmp_path):
    questions = read_questions(Benchmark(write_colour_questions(tmp_path, "test", scenes=1, shapes=4)))
    model = igvlm_reference.wrapped(frism_jax.load(vlms("llava")), encoders("clip"), 0.1)
    misled = arms.with_wrong_questions(model, questions)
    inputs = oracle.process(model.processor, [("What color is the circle?", [tiny.noise_image(0)])])
    expected = model.logits(**inputs, instructions=["What color is the cross?"])
    np.testing.assert_allclose(misled.logits(**inputs), expected, atol=1e-6)
    assert np.abs(model.logits(**inputs) - expected).max() > 1e-3


@pytest.mark.parametrize("adjacent_positions", [False, True])
def test_a_smaller_tile_takes_the_positions_that_were_asked_for(adjacent_positions, vlms, tmp_path, monkeypatch):
    monkeypatch.setattr(smolvlm, "_VLM", str(vlms("smolvlm2")))
    copy = smolvlm.smolvlm_at_resolution(16, tmp_path, adjacent_positions)

    def embed_patches(folder, pixels):
        embeddings = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).vision_model.embeddings
        grid = pixels.shape[-1] // embeddings.patch_size
        mask = torch.ones(1, grid, grid, dtype=torch.bool)
        return embeddings(pixels, mask).reshape(grid, grid, -1).detach().numpy()

    full_tile = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    corner = full_tile[..., :16, :16]
    adjacent = embed_patches(vlms("smolvlm2"), full_tile)[:2, :2]
    spread = embed_patches(vlms("smolvlm2"), corner)
    assert np.abs(adjacent - spread).max() > 1e-3
    np.testing.assert_allclose(embed_patches(copy, corner), adjacent if adjacent_positions else spread, atol=1e-5)
