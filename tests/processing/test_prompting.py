"""What reaches the model: system turns, an adapter's template, large images and long examples."""

import json
import shutil

import peft
import pytest
from PIL import Image

import frism_jax
from frism_jax import InputError
from frism_jax.data.training_examples import read_training_examples
from frism_jax.inference.prompts import build_prompt
from frism_jax.methods.lsc import probing
from frism_jax.models.families import qwen_vl_images
from frism_jax.recipes import TrainRecipe
from frism_jax.training.stage_loader import StageLoader
from tests.helpers import oracle, tiny


def lessons(path, *said, **fields):
    path.write_text(json.dumps({"conversations": [{"from": role, "value": text} for role, text in said]} | fields))
    return read_training_examples(TrainRecipe(data=str(path)))


TURNS = ("human", "Why?"), ("gpt", "So.")


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("qwen2_5_vl", "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?"),
        ("llava", "USER: Be brief.\n\nWhy?"),  # Its template has no system turn.
    ],
)
def test_a_system_turn_is_trained_with(vlms, tmp_path, family, start):
    model = frism_jax.load(vlms(family))
    as_turn = lessons(tmp_path / "a.json", ("system", "Be brief."), *TURNS)
    assert lessons(tmp_path / "a.json", *TURNS, system="Be brief.") == as_turn
    assert start in model.chat_format.tokenizer.decode(build_prompt(model, model.chat_format, as_turn[0], []).token_ids)


def test_a_system_turn_changes_the_name_of_stored_run_state(models, tmp_path):
    model = frism_jax.load(models.vlm)

    def fingerprint(*said):
        return StageLoader(model, model.chat_format, lessons(tmp_path / "a.json", *said), TrainRecipe()).fingerprint()

    assert len({fingerprint(*TURNS), fingerprint(("system", "A"), *TURNS), fingerprint(("system", "B"), *TURNS)}) == 3


def test_examples_that_are_too_long_are_left_out_only_if_asked(models, tmp_path):
    model = frism_jax.load(models.vlm)
    most = model.config.decoder.max_length
    examples = lessons(tmp_path / "a.json", *TURNS, ("human", "a" * most), ("gpt", "So."))
    with pytest.raises(InputError, match=f"answer 2 has .* set max_length={most}"):
        StageLoader(model, model.chat_format, examples, TrainRecipe())
    assert len(StageLoader(model, model.chat_format, examples, TrainRecipe(max_length=most)).rows) == 1


@pytest.mark.parametrize(("keys", "limit"), [({}, 16), ({"think_end": 5}, 2048)])
def test_diagnose_leaves_a_thinking_model_room_to_think(models, monkeypatch, keys, limit):
    def stop_at_generation(load, prompts, entries, limit, *rest, **more):
        raise InputError(f"The limit is {limit}.")

    monkeypatch.setattr(probing, "cached_answers", stop_at_generation)
    with pytest.raises(InputError, match=f"The limit is {limit}"):
        frism_jax.diagnose(models.vlm, data="bongard:test:14", shots=1, episodes=2, split_images=False, **keys)


def test_an_adapter_is_prompted_in_its_own_template(vlms, tmp_path):
    base = tiny.reconfigured(vlms("llava"), tmp_path / "base", "tokenizer_config.json", chat_template="Text only")
    adapted = peft.get_peft_model(oracle.load_vlm(base), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained(adapter := tmp_path / "lora")

    def prompt():
        chat = frism_jax.load(adapter).chat_format
        return chat.tokenizer.decode(chat.prompt_ids("Why?"))

    shutil.copy(base / "tokenizer_config.json", adapter)
    assert "USER: Why?" in prompt()
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0]['content'][-1]['text'] }} A:")
    assert prompt().endswith("Q: Why? A:")


def test_qwen_scales_down_an_image_that_is_too_large_and_a_refusal_names_the_row(vlms, tmp_path, monkeypatch):
    folder = vlms("qwen2_5_vl")
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")
    processor = frism_jax.load(folder).processor

    def patches(**options):
        return len(processor(text=processor.image_token, images=[tmp_path / "a.png"], **options)["pixel_values"])

    whole = patches()
    monkeypatch.setattr(qwen_vl_images, "_DEFAULT_MAX_PATCHES", whole // 2)
    assert patches() <= whole // 2 < patches(max_pixels=400 * 300)
    rows = [{"image": "a.png", "question": question, "answer": "1"} for question in ("Why?", "a" * 50_000)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows[:1]))
    assert frism_jax.eval(folder, data=data, max_new_tokens=1)["n"] == 1
    data.write_text(json.dumps(rows))
    with pytest.raises(InputError, match="item 2: the prompt has"):
        frism_jax.eval(folder, data=data, max_new_tokens=1)
