"""`frism fuse`, against a reference made of transformers' modules."""

import json

import numpy as np
import pytest
import torch

import frism_jax
from frism_jax.methods.visionfuse import compatibility, tokens
from frism_jax.methods.visionfuse.options import FusionOptions
from tests.helpers import families, oracle, tiny
from tests.helpers.cli import frism
from tests.helpers.fusion import on_base
from tests.helpers.processes import launch

IMAGE = tiny.noise_image(0)
ASKED = {"prompt": "Why?", "images": [IMAGE], "max_new_tokens": 4, "split_images": False}


def decoder_of(folder):
    """Under the names of a plain language model."""
    model = oracle.load_vlm(folder)
    weights = {f"model.{name}": value for name, value in model.get_decoder().state_dict().items()}
    return weights | {"lm_head.weight": model.lm_head.weight.data}


@pytest.fixture(scope="module")
def pair(models, vlms, tmp_path_factory):
    """A SmolVLM and a LLaVA on one base."""
    root = tmp_path_factory.mktemp("members")
    members = [on_base(vlm, models.base, root / f"m{n}", n) for n, vlm in enumerate([models.vlm, vlms("llava")])]
    return {"member": members, "base": models.base, "out_dtype": "float32", "check": "off"}


@pytest.fixture(scope="module")
def fused(pair, tmp_path_factory):
    out = tmp_path_factory.mktemp("fused") / "out"
    words = [word for member in pair["member"] for word in ("--member", member)]
    words += ["--base", pair["base"], "--scale", 0.7, "--set", "out_dtype=float32"]
    done = frism("fuse", *words, "--out", out, "--json")
    assert done.exit_code == 0, done.output
    return out, json.loads(done.stdout)


def logits(folder):
    model = frism_jax.load(folder)
    ids = np.array([model.chat_format.prompt_ids("Why?", 1)])
    return np.asarray(model.logits(ids, images=[IMAGE], split_images=False))


def embedded(folder, **options):
    """The prompt's embeddings by transformers, and where the image's are."""
    model = oracle.load_vlm(folder)
    inputs = oracle.as_torch(oracle.process(frism_jax.load(folder).processor, [("Why?", [IMAGE])], **options))
    states = model(**inputs, output_hidden_states=True).hidden_states[0]
    return inputs["input_ids"][0], states[0], torch.nonzero(inputs["input_ids"][0] == model.config.image_token_id)[:, 0]


@torch.no_grad()
def test_members_of_two_families_match_a_reference_of_transformers_modules(pair, fused):
    (first, second), base = pair["member"], tiny.tensors_of(pair["base"])
    ours, theirs, model = decoder_of(first), decoder_of(second), oracle.load_vlm(first)
    base["lm_head.weight"] = base["model.embed_tokens.weight"]
    for name, value in ours.items():
        rows = slice(259 if "embed" in name or "head" in name else None)  # The added tokens stay the first's.
        old = base[name][rows].float()
        value[rows] = old + 0.7 * (value[rows] - old + theirs[name][rows] - old)
    model.lm_head.weight.data = ours.pop("lm_head.weight")
    model.get_decoder().load_state_dict({name.removeprefix("model."): value for name, value in ours.items()})

    ids, states, places = embedded(first, do_image_splitting=False)
    _, others, other_places = embedded(second)
    whole, end = model.get_input_embeddings()(ids), places[-1] + 1
    whole[places] = states[places]
    expected = model(inputs_embeds=torch.cat([whole[:end], others[other_places], whole[end:]])[None]).logits.numpy()
    np.testing.assert_allclose(logits(fused[0]), expected, atol=2e-4)
    (answer,) = oracle.our_tokens(frism_jax.load(fused[0]), [("Why?", [IMAGE])], 1, split_images=False)
    assert answer == [expected[0, -1].argmax()]


def test_a_fused_model_takes_an_empty_list_of_images(fused):
    assert frism_jax.load(fused[0]).batch([[1, 2]], images=[])["prepared_images"] is None


@pytest.mark.parametrize("family", tiny.mostly_slow(["qwen3_vl", "llava_next"], "qwen3_vl"))
def test_one_member_at_scale_1_is_that_member(vlms, tmp_path, family):
    base = families.donor_for(vlms(family), tmp_path)[1]
    frism_jax.fuse(out=tmp_path / "out", member=[vlms(family)], base=base, max_tokens=500, check="off")
    ours = frism_jax.load(tmp_path / "out")
    inputs = oracle.as_torch(oracle.process(ours.processor, [("Why?", [IMAGE])]))
    expected = oracle.load_vlm(vlms(family))(**inputs).logits.detach().numpy()
    assert ours.fusion and not oracle.changed_tensors(tmp_path / "out", vlms(family))
    found = ours.logits(np.array([ours.chat_format.prompt_ids("Why?", 1)]), images=[IMAGE])
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ({}, (0.5, 0.5)),
        ({"normalize": True}, (0.5, 0.5)),
        ({"method": "linear", "weight": 3}, (0.25, 0.75)),
        ({"frozen": True}, (0.5, 0)),
    ],
)
def test_the_members_shares(pair, tmp_path, keys, shares):
    (first, second), name = pair["member"], "model.layers.1.mlp.up_proj.weight"
    if keys.get("frozen"):
        second, keys = on_base(second, pair["base"], tmp_path / "frozen", 0, size=0), {}
    frism_jax.fuse(out=tmp_path / "out", **pair | keys | {"member": [first, second]})
    base = tiny.tensors_of(pair["base"])[name].float()
    expected = sum(
        share * (decoder_of(member)[name] - base) for share, member in zip(shares, pair["member"], strict=True)
    )
    found = tiny.tensors_of(tmp_path / "out")[name.replace("model.", "model.text_model.")]
    torch.testing.assert_close(found - base, expected, atol=1e-6, rtol=0)


def test_the_family_check_measures_the_weights_and_warns_of_strangers(pair, fused, models, tmp_path):
    first, second = map(decoder_of, pair["member"])
    names = [name for name in first if name.endswith("_proj.weight")]
    size, apart = (sum(float((first[n] - sign * second[n]).square().sum()) for n in names) for sign in (0, 1))
    (found,) = fused[1]["pairs"]
    assert found["distance"] == pytest.approx((apart / size) ** 0.5, rel=1e-4) and 0 <= found["attention_overlap"] < 1
    assert not [text for text in fused[1]["warnings"] if "TextVQA" in text]
    strangers = pair | {"member": [pair["member"][0], models.vlm], "check": "all"}
    result = frism_jax.fuse(out=tmp_path / "out", **strangers, force=True)
    assert len([text for text in result["warnings"] if "TextVQA" in text]) == 2
    assert result["pairs"][0]["token_cosine"] == pytest.approx(1, abs=1e-5)  # They have one tower.


def test_a_region_is_the_most_attended_quarter_at_its_place_in_the_image():
    expected = np.zeros((32, 32), bool)
    expected[:8, 24:] = True
    np.testing.assert_array_equal(
        compatibility.attended_region(np.array([0.1, 0.6, 0.2, 0.1, 9]), (0.5, 0, 1, 0.5)), expected
    )


def test_the_controls_and_the_budgets():
    first, second = np.eye(3, 4), np.array([[0, 0, 0, 1], [0, 2, 0.1, 0], [3, 0, 0, 0.2]])
    expected = {"concatenate": [*first, *second], "duplicate": [*first, *first], "add": first + second, "first": first}
    for how_joined, joined in expected.items():
        np.testing.assert_array_equal(tokens.join([first, second], FusionOptions(tokens=how_joined)), joined)
    joined, at_random = np.concatenate([first, second]), FusionOptions(max_tokens=4, drop="random")
    assert tokens.indices_within_budget(joined, FusionOptions(max_tokens=4), "0").tolist() == [0, 1, 2, 3]
    draws = [tuple(tokens.indices_within_budget(joined, at_random, key)) for key in "0123450"]
    assert draws[0] == draws[-1] and len(set(draws)) > 2 and all([*draw] == sorted(set(draw)) for draw in draws)


def test_a_budget_a_crop_and_no_merge_reach_the_model(pair, tmp_path):
    keys = {"member": pair["member"], "merge_llm": False, "check": "off", "crops": [None, [0.5, 0, 1, 0.5]]}
    frism_jax.fuse(out=tmp_path / "out", **keys)
    assert not oracle.changed_tensors(tmp_path / "out", pair["member"][0])
    (prompt,) = oracle.our_prompts(frism_jax.load(tmp_path / "out"), [("Why?", [IMAGE])], split_images=False)
    (part,) = oracle.our_prompts(frism_jax.load(pair["member"][1]), [("Why?", [IMAGE.crop((25, 0, 50, 20))])])
    np.testing.assert_allclose(prompt.images[0]()[4:], part.images[0](), atol=1e-6)
    frism_jax.fuse(out=tmp_path / "less", max_tokens=6, **keys)
    assert logits(tmp_path / "less").shape[1] == len(prompt) - 7


@pytest.mark.slow
def test_a_fused_model_is_saved_converted_scored_and_takes_a_frism_donor(fused, keys, tmp_path):
    saved = frism_jax.save(frism_jax.load(fused[0]), tmp_path / "saved")
    frism_jax.convert(saved, tmp_path / "orbax", to="orbax")
    np.testing.assert_array_equal(logits(tmp_path / "orbax"), logits(fused[0]))
    frism_jax.merge(
        out=tmp_path / "merged", **keys | {"vlm": fused[0], "steps": 2, "examples": 9, "max_new_tokens": 2}, force=True
    )
    before, after = logits(fused[0]), logits(tmp_path / "merged")
    assert before.shape == after.shape and np.abs(before - after).max() > 0.01
    quick = {"split_images": False, "max_new_tokens": 2}
    assert frism_jax.eval(tmp_path / "merged", data="quadrants:test:1", **quick)["n"] == 4
    assert frism_jax.diagnose(tmp_path / "merged", data="bongard:test:14", shots=1, episodes=2, **quick)["n"] == 2


@pytest.mark.slow
def test_sharded_it_gives_the_same_check_and_answer(pair, fused, tmp_path):
    IMAGE.save(tmp_path / "image.png")
    fusing = ["fuse", *(word for member in pair["member"] for word in ("--member", member)), "--base", pair["base"]]
    fusing += ["--scale", 0.7, "--set", "out_dtype=float32", "--out", tmp_path / "out"]
    asking = ["generate", tmp_path / "out", "--prompt", "Why?", "--image", tmp_path / "image.png"]
    asking += ["--max-new-tokens", 4, "--set", "split_images=false"]
    rest = ["--mesh", "1x2x2", "--cache-dir", tmp_path / "cache"]
    result, answer = launch([fusing + rest, asking + rest], devices=2, hosts=2)[0].results()
    for name in ("distance", "token_cosine", "attention_overlap"):
        assert result["pairs"][0][name] == pytest.approx(fused[1]["pairs"][0][name], abs=1e-4)
    assert answer["text"] == frism_jax.generate(fused[0], **ASKED)["text"]


def test_members_that_cannot_be_fused_are_refused_with_the_reason(pair, vlms, tmp_path):
    first, second = pair["member"]
    text = json.loads((second / "config.json").read_text())["text_config"]
    words = json.loads((second / "tokenizer.json").read_text())["model"]
    words["vocab"] |= {"a": words["vocab"]["b"], "b": words["vocab"]["a"]}
    wide = tiny.reconfigured(second, tmp_path / "wide", text_config=text | {"hidden_size": 64})
    short = tiny.reconfigured(second, tmp_path / "short", text_config=text | {"max_position_embeddings": 140})
    swapped = tiny.reconfigured(second, tmp_path / "swapped", "tokenizer.json", model=words)
    for keys, message in [
        ({"member": [first, wide]}, "has width 32 and .* 64"),
        ({"member": [first, swapped]}, r"clash on 2 ids, such as \d+ \('a' against 'b'\)"),
        ({"member": [short, first]}, "gives 29 tokens, which overflow the context"),
        ({"member": [first, vlms("qwen3_vl")]}, "Name it first"),
        ({"member": [first, pair["base"]]}, "reads no images"),
        ({"tokens": "add"}, "20 and 9 tokens, which cannot be added"),
        ({"base": None}, "No base is named"),
        ({"method": "frism"}, "Fuse first"),
        ({"max_token": 3}, "max_tokens"),
    ]:
        with pytest.raises(frism_jax.InputError, match=message):
            frism_jax.fuse(out=tmp_path / "out", **pair | keys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(3))
def test_rounding_does_not_choose_among_copies_of_tokens(seed):
    copied = np.random.default_rng(seed).standard_normal((20, 576), np.float32)
    assert tokens.least_redundant(np.concatenate([copied, copied]), 30).tolist() == [*range(20), *range(30, 40)]
