"""The image options that a model was made with are its defaults, here and in transformers."""

import json

import pytest
import transformers

import frism_jax
from conversion.source import locate
from frism_jax.data.images import Picture
from frism_jax.models.image_features import prepare_image
from frism_jax.models.image_settings import store_image_options
from frism_jax.recipes import ImageOptions
from tests.helpers import families, oracle, tiny

SQUARE, WIDE = tiny.noise_image(0, (60, 60)), tiny.noise_image(1, (90, 30))
CASES = [
    ("smolvlm", {"split_images": False}),
    ("smolvlm", {"max_pixels": 34**2}),
    ("qwen2_5_vl", {"max_pixels": 600}),
    ("qwen3_vl", {"min_pixels": 9000}),
    ("internvl", {"split_images": False}),
    ("internvl", {"max_pixels": 600}),
    ("original", {"split_images": False}),
    ("llava_next", {"max_pixels": 300}),
]


def token_count(folder, image, **options):
    model = frism_jax.load(folder)
    return len(prepare_image(model, model.chat_format, Picture.of(image), ImageOptions(**options))[0].token_ids)


@pytest.mark.parametrize(("family", "options"), CASES, ids=str)
def test_stored_options_give_the_tokens_that_passing_them_gave(models, vlms, original, tmp_path, family, options):
    source = {"smolvlm": models.vlm, "original": original}.get(family) or vlms(family)
    copy = families.rewritten(source, tmp_path / "copy", tiny.tensors_of(source))
    store_image_options(copy, locate(source), ImageOptions(**options))
    assert token_count(copy, SQUARE) == token_count(source, SQUARE, **options) != token_count(source, SQUARE)
    assert token_count(copy, WIDE, **options) == token_count(source, WIDE, **options)
    others = {"split_images": True, "min_pixels": 256, "max_pixels": 3000}
    assert token_count(copy, SQUARE, **others) == token_count(source, SQUARE, **others)


@pytest.mark.parametrize("job", ["search", "merged adapter", "trained adapter"])
def test_every_output_keeps_the_options_that_it_was_run_with(models, keys, tmp_path, job):
    out, plain = tmp_path / "out", {"method": "task_arithmetic", "scale": 0.2, "split_images": False}
    if job == "search":
        suites = {"reasoning": "quadrants:test:4", "perception": "quadrants:validation:4"}
        benchmarks = {suite: {"data": data, "max_new_tokens": 1} for suite, data in suites.items()}
        frism_jax.search(out=out, **models._asdict(), **plain, **benchmarks, space={"seed": [0]})
    elif job == "merged adapter":
        frism_jax.merge(out=out, **keys | plain, adapter_rank=2, modules="q_proj")
    else:
        tuning = {"method": "finetune", "llm_tuning": "lora", "as_adapter": True, "steps": 1, "batch_size": 2}
        frism_jax.train(out=out, vlm=models.vlm, data="quadrants:train:1", split_images=False, **tuning)
    assert token_count(out, SQUARE) == token_count(models.vlm, SQUARE, split_images=False)


def test_transformers_does_not_split_the_images_of_a_merge_that_was_calibrated_so(merged, models):
    def tiles(folder):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return oracle.process(processor, [("Why?", [SQUARE])])["pixel_values"].shape[1]

    assert (tiles(merged[0]), tiles(models.vlm)) == (1, 5)


def test_two_models_are_compared_on_the_same_pixels(merged, models, tmp_path):
    keys = {"data": "quadrants:test:2", "max_new_tokens": 4}
    frism_jax.eval(merged[0], against=models.vlm, out=tmp_path / "both", **keys)
    for split in (False, True):
        frism_jax.eval(models.vlm, out=tmp_path / str(split), split_images=split, **keys)

    def replies(path):
        return [json.loads(line)["token_ids"] for line in (tmp_path / path).read_text().splitlines()]

    assert replies("both/against-predictions.jsonl") == replies("False/predictions.jsonl")
    assert replies("True/predictions.jsonl") != replies("False/predictions.jsonl")
