"""The skill pipeline from end to end, on tiny models and a skill that they can really learn."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

import frism_jax
from conversion.errors import BadMerge, InputError
from frism_jax.cache import Cache
from frism_jax.data.problems.problem import Problem
from frism_jax.data.problems.reader import read_tasks
from frism_jax.methods.skill import judging, pipeline, selection
from frism_jax.methods.skill.solver import Solver
from frism_jax.processing.batching import Prompt
from frism_jax.recipes import ImageOptions
from frism_jax.training import loop
from frism_jax.training.teacher import greedy_answers
from tests.helpers import colours, oracle, tiny
from tests.helpers.validation import overruled_validation


@pytest.fixture(scope="module", autouse=True)
def _empty_cache(tmp_path_factory):
    """Other modules cache the same examples from other batches, with other rounding, which training would magnify."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FRISM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return colours.write_problems(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def problems(tmp_path_factory, rows):
    return colours.write_rows(tmp_path_factory.mktemp("problems") / "colours.jsonl", rows)


def problems_of(path, split):
    (task,) = read_tasks(path, 1000, None, None, 0)
    return task.problems(split, 1000)


@pytest.fixture(scope="module")
def lessons(problems):
    return [(problem.text, problem.answer) for problem in problems_of(problems, "train")]


@pytest.fixture(scope="module")
def skilled(tmp_path_factory, models, lessons):
    return colours.teach(models.base, tmp_path_factory.mktemp("skilled") / "donor", lessons)


@pytest.fixture(scope="module")
def settings(models, problems):
    """A random VLM has no perception to keep, so its KL budget is loose."""
    return {
        "vlm": models.vlm,
        "problems": problems,
        "max_tasks": 1,
        "probe_problems": 8,
        "answers": 24,
        "pictured": 0.75,
        "max_answer_tokens": 4,
        "test_problems": 24,
        "perception_questions": 12,
        "steps": 40,
        "batch_size": 16,
        "correction_learning_rate": 0.03,
        "answer_weight": 20,
        "kl_budget": 50,
        "data": "builtin:scenes",
        "examples": 20,
        "max_new_tokens": 4,
        "split_images": False,
    }


@pytest.fixture(scope="module")
def taught(tmp_path_factory, models, skilled, settings):
    out = tmp_path_factory.mktemp("taught") / "out"
    return out, frism_jax.merge(out=out, donor=skilled, base=models.base, **settings)


def accuracy_in_transformers(model, folder, problems, count):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    held_out = problems_of(problems, "test")[:count]
    cases = [(problem.question, [Image.open(problem.figure.content)]) for problem in held_out]
    replies = oracle.their_tokens(model, oracle.process(processor, cases, do_image_splitting=False), 4)
    texts = [processor.tokenizer.decode(reply, skip_special_tokens=True).strip() for reply in replies]
    return np.mean([text == problem.answer for text, problem in zip(texts, held_out, strict=True)])


def assert_same_weights(first, second):
    torch.testing.assert_close(tiny.tensors_of(first), tiny.tensors_of(second), rtol=0, atol=0)


def test_the_default_merge_carries_a_donors_skill_into_images(taught, models, problems):
    out, result = taught
    verdict = result["verdict"]
    assert next(iter(result)) == "verdict"
    assert verdict["outcome"] == "gain"
    assert verdict["donor"]["credited"]
    assert [entry["teacher"] for entry in result["probe"]] == ["donor"]

    measured = accuracy_in_transformers(oracle.load_vlm(out), out, problems, 24)
    assert measured > 0.7
    assert verdict["skill"]["after"]["value"] == pytest.approx(measured)
    assert accuracy_in_transformers(oracle.load_vlm(models.vlm), out, problems, 24) < 0.2


def test_gates_that_do_not_help_are_left_out(taught):
    out, result = taught
    scores = {entry["candidate"]: entry["right"] for entry in result["parts"]["validation"]}
    assert scores["gates"] <= scores["vlm"] < scores["correction"]
    assert sorted(path.name for path in out.glob("frism/*.safetensors")) == ["correction.safetensors"]


@pytest.fixture(scope="module")
def both_parts(tmp_path_factory, models, skilled, settings, taught):
    """A random VLM is no kin of the donor's base, so validation must be overruled to keep the gates."""
    out = tmp_path_factory.mktemp("both") / "out"
    with overruled_validation(correction=True):
        return out, frism_jax.merge(out=out, donor=skilled, base=models.base, **settings)


@pytest.mark.parametrize("factor", [1, 0.5])
def test_the_weights_are_the_gated_delta_plus_the_correction(both_parts, models, skilled, tmp_path, factor):
    out, result = both_parts
    assert result["verdict"]["outcome"] == "gain"
    frism_jax.merge(out=tmp_path / "again", gates=out, scale=factor * result["scale"])
    if factor == 1:
        assert_same_weights(out, tmp_path / "again")

    name = "model.layers.1.mlp.down_proj.weight"
    delta = (tiny.tensors_of(skilled)[name].double() - tiny.tensors_of(models.base)[name].double()).numpy()
    stored = load_file(out / "frism/correction.safetensors") | load_file(out / "frism/gates.safetensors")
    left, right, gates, vectors = (
        stored[f"layers.1.down_proj.{part}"] for part in ("left", "right", "gates", "vectors")
    )
    assert gates.std() > 0.05
    update = result["scale"] * (vectors * gates) @ vectors.T @ delta + (left @ right).T
    name = name.replace("model.", "model.text_model.")
    expected = tiny.tensors_of(models.vlm)[name].double().numpy() + factor * update
    np.testing.assert_allclose(tiny.tensors_of(tmp_path / "again")[name].double(), expected, rtol=2**-8, atol=1e-6)


def test_gates_alone_are_kept_if_the_correction_does_not_help(both_parts, models, skilled, settings, tmp_path):
    with overruled_validation(correction=False):
        result = frism_jax.merge(out=tmp_path / "out", donor=skilled, base=models.base, **settings)
    assert (result["parts"]["gates"], result["parts"]["correction"]) == (True, False)
    assert sorted(path.name for path in tmp_path.glob("out/frism/*.safetensors")) == ["gates.safetensors"]
    frism_jax.merge(out=tmp_path / "again", gates=tmp_path / "out")
    assert_same_weights(tmp_path / "out", tmp_path / "again")


def test_a_control_that_wins_on_validation_is_the_merge(both_parts, models, skilled, settings, tmp_path, monkeypatch):
    keys = settings | {"donor": skilled, "base": models.base}
    with pytest.raises(BadMerge, match="control would be the VLM itself"):
        frism_jax.merge(out=tmp_path / "nothing", parts="control", **keys)

    def as_if_the_vlm_had_answered(learned, *_):
        return [dataclasses.replace(entry, teacher="vlm") for entry in learned]

    monkeypatch.setattr(pipeline, "without_donor", as_if_the_vlm_had_answered)
    with overruled_validation(correction=False, control=True):
        result = frism_jax.merge(out=tmp_path / "out", **keys)
    frism_jax.merge(out=tmp_path / "control", parts="control", **keys)

    assert_same_weights(tmp_path / "out", tmp_path / "control")
    assert result["parts"]["validation"][-1]["candidate"] == "control"
    assert not result["parts"]["gates"]
    assert result["verdict"]["outcome"] == "gain"
    assert not result["verdict"]["donor"]["credited"]
    assert "The donor accounts for none of the gain" in (tmp_path / "out/README.md").read_text()


def test_a_choice_without_validation_problems_is_refused(taught, models, skilled, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "held_out_problems", lambda *_: ([], True))
    with pytest.raises(InputError, match="No validation problem of the donor's tasks"):
        frism_jax.merge(out=tmp_path / "out", donor=skilled, base=models.base, **settings)


def test_a_saved_merge_is_exported_again_and_its_recipe_repeats_it(taught, tmp_path):
    out, result = taught
    frism_jax.merge(out=tmp_path / "exported", gates=out)
    assert_same_weights(out, tmp_path / "exported")
    repeated = frism_jax.merge(out.with_name("out.private") / "frism/recipe.yaml", out=tmp_path / "repeated")
    assert_same_weights(out, tmp_path / "repeated")
    assert repeated["verdict"] == result["verdict"]


def test_an_interrupted_correction_resumes(taught, skilled, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    steps = []

    def stop_once(step, metrics):
        steps.append(step)
        if steps == [1, 2]:
            raise KeyboardInterrupt

    keys = settings | {"method": "distill", "donor": skilled, "on_step": stop_once}
    with pytest.raises(KeyboardInterrupt):
        frism_jax.merge(out=tmp_path / "out", **keys)
    frism_jax.merge(out=tmp_path / "out", **keys)
    assert steps == [1, 2, *range(2, settings["steps"] + 1)]
    assert_same_weights(taught[0], tmp_path / "out")


def test_test_labels_change_the_verdict_and_not_the_model(taught, models, skilled, settings, rows, tmp_path):
    out, result = taught
    test_images = {str(problem.figure.content) for problem in problems_of(settings["problems"], "test")}
    mislabelled = [row | {"answer": "9"} if row["image"] in test_images else row for row in rows]
    keys = settings | {"problems": colours.write_rows(tmp_path / "mislabelled.jsonl", mislabelled)}
    # With a new cache, the model is really trained again.
    other = frism_jax.merge(out=tmp_path / "out", donor=skilled, base=models.base, cache_dir=tmp_path / "cache", **keys)
    assert_same_weights(out, tmp_path / "out")
    assert (result["verdict"]["outcome"], other["verdict"]["outcome"]) == ("gain", "no_gain_shown")


def test_a_skilled_base_plus_noise_gets_no_credit(skilled, settings, tmp_path):
    noisy = tiny.tuned(skilled, tmp_path / "noisy", seed=7, size=0.003)
    result = frism_jax.merge(out=tmp_path / "out", donor=noisy, base=skilled, **settings)
    assert result["verdict"]["outcome"] == "gain"
    assert not result["verdict"]["donor"]["credited"]
    assert [entry["teacher"] for entry in result["probe"]] == ["base"]
    assert not (tmp_path / "out/frism/gates.safetensors").exists()


def test_a_random_delta_gets_no_credit(models, settings, tmp_path):
    result = frism_jax.merge(out=tmp_path / "out", donor=models.donor, base=models.base, **settings)
    assert result["verdict"]["outcome"] == "no_gain_shown"
    assert not result["verdict"]["donor"]["credited"]
    assert any("found no task" in warning for warning in result["warnings"])
    with pytest.raises(InputError, match="found no task"):
        frism_jax.merge(out=tmp_path / "distilled", method="distill", donor=models.donor, **settings)


def test_distill_takes_a_donor_of_another_shape_and_writes_an_adapter(models, lessons, settings, problems, tmp_path):
    other_family = tiny.build_llm(tmp_path / "qwen", kind="qwen2", hidden_size=48, num_hidden_layers=2)
    donor = colours.teach(other_family, tmp_path / "donor", lessons)
    result = frism_jax.merge(out=tmp_path / "out", method="distill", donor=donor, adapter_rank=8, **settings)
    assert result["verdict"]["donor"]["credited"]
    assert result["adapter"]["energy_kept"] == pytest.approx(1, abs=1e-4)
    adapted = peft.PeftModel.from_pretrained(oracle.load_vlm(models.vlm), tmp_path / "out")
    assert accuracy_in_transformers(adapted, models.vlm, problems, 24) > 0.7

    processor = transformers.AutoProcessor.from_pretrained(models.vlm)
    assert processor.image_processor.do_image_splitting
    example = (tmp_path / "out/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(example, {"MODEL": tmp_path / "out", "base_model": oracle.load_vlm(models.vlm), "processor": processor})
    assert not processor.image_processor.do_image_splitting


def test_problems_without_answers_are_learned_by_agreement(skilled, settings, rows, problems, tmp_path):
    unlabelled = [{key: value for key, value in row.items() if key != "answer"} for row in rows]
    keys = settings | {"problems": unlabelled, "samples": 3}
    result = frism_jax.merge(out=tmp_path / "out", method="distill", donor=skilled, **keys)
    assert not result["verdict"]["has_labels"]
    assert accuracy_in_transformers(oracle.load_vlm(tmp_path / "out"), settings["vlm"], problems, 24) > 0.7


def test_a_probe_without_answers_says_what_agreement_takes(models, settings, rows, tmp_path):
    unlabelled = [{key: value for key, value in row.items() if key != "answer"} for row in rows]
    keys = settings | {"problems": unlabelled, "samples": 1}
    with pytest.raises(BadMerge, match="only if several tries agree"):
        frism_jax.merge(out=tmp_path / "out", method="distill", donor=models.donor, **keys)


def test_a_verdict_that_could_refuse_nothing_is_refused(taught, skilled, settings, tmp_path, monkeypatch):
    in_five_groups = [Problem(str(index), f"{index}?", "1", group=f"set {index % 5}") for index in range(24)]
    monkeypatch.setattr(pipeline, "held_out_problems", lambda *_: (in_five_groups, True))
    monkeypatch.setattr(pipeline, "train_correction", lambda *_: pytest.fail("It is refused only after training."))
    with pytest.raises(InputError, match="only 5 independent test problems"):
        frism_jax.merge(out=tmp_path / "out", method="distill", donor=skilled, **settings)


def test_a_reply_is_not_reused_under_other_stop_tokens(models, tmp_path):
    model = frism_jax.load(models.donor)
    prompts = [Prompt(np.arange(5, 12), is_image=np.zeros(7, bool), key="a prompt")]
    (whole,) = greedy_answers(model, prompts, 4, (), Cache(tmp_path), "")
    (stopped,) = greedy_answers(model, prompts, 4, whole[:1], Cache(tmp_path), "")
    assert (len(whole), stopped) == (4, whole[:1])


def test_a_sample_does_not_depend_on_what_the_cache_holds(models, tmp_path):
    model = frism_jax.load(models.donor)
    problems = [Problem(str(index), f"{index}?", "1") for index in range(3)]

    def samples(cache, some, attempt=1):
        chat = oracle.chat_of(model)
        keys = {"thinking_tags": {}, "max_tokens": 6, "image_options": ImageOptions(), "cache": Cache(tmp_path / cache)}
        solver = Solver(name="", load=lambda: model, chat=chat, **keys)
        return [reply.token_ids for reply in solver.solve(some, "", attempt=attempt)]

    assert samples("first", problems[::-1])[::-1] == samples("second", problems) != samples("second", problems, 2)


def test_a_search_refuses_to_train_on_its_test_questions(models, settings, problems, tmp_path, monkeypatch):
    monkeypatch.setattr("frism_jax.jobs.search.TrialRunner", lambda *_: pytest.fail("It is refused only after work."))
    suites = {"reasoning": problems, "perception": {"data": "quadrants:test:4"}, "space": {"steps": [1]}}
    keys = {key: value for key, value in settings.items() if key != "steps"}
    with pytest.raises(BadMerge, match="among the problems"):
        frism_jax.search(out=tmp_path / "out", donor=models.donor, base=models.base, **suites, **keys)


@pytest.mark.slow
def test_a_search_does_not_publish_the_users_categories(models, skilled, settings, rows, tmp_path):
    suites = {
        suite: {"data": f"quadrants:{split}:4", "max_new_tokens": 1}
        for suite, split in (("reasoning", "test"), ("perception", "validation"))
    }
    keys = settings | {"problems": [row | {"category": "XYZZY"} for row in rows], "force": True}
    frism_jax.search(out=tmp_path / "out", method="distill", donor=skilled, space={"seed": [0]}, **suites, **keys)
    assert "XYZZY" in (tmp_path / "out.private/frism/search.json").read_text()
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"XYZZY" in path.read_bytes()]


def test_a_merge_that_sees_worse_is_refused(taught, skilled, models, settings, rows, tmp_path, monkeypatch):
    """The taught VLM names colours. A donor with other digits for them takes that away."""
    out, _ = taught
    seen = [
        problem.as_question(judging.as_image(problem)) for problem in problems_of(settings["problems"], "test")[:24]
    ]
    monkeypatch.setattr(judging, "perception_questions", lambda count: seen)
    shifted = [row | {"answer": str(int(row["answer"]) % 6 + 1)} for row in rows]
    path = colours.write_rows(tmp_path / "shifted.jsonl", shifted)
    donor = colours.teach(models.base, tmp_path / "donor", [(p.text, p.answer) for p in problems_of(path, "train")])
    with pytest.raises(BadMerge, match="sees worse"):
        frism_jax.merge(
            out=tmp_path / "out", method="distill", donor=donor, **settings | {"vlm": out, "problems": path}
        )
    assert not (tmp_path / "out").exists()


def test_the_models_folder_does_not_name_the_problems(taught, problems):
    out, _ = taught
    for file in ("frism/record.json", "frism/recipe.yaml", "report.html", "README.md"):
        assert "colours.jsonl" not in (out / file).read_text()
    assert (
        json.loads((out.with_name("out.private") / "frism/record.json").read_text())["recipe"]["problems"] == problems
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kinds": ["sums"]}, "Leave one of them out"),
        ({"probe_problems": 4}, "Set probe_problems to 8"),
        ({"max_tasks": 20}, "Set test_problems to 40"),
        ({"objective": "skill", "loss": lambda terms: terms.kl}, "objective='paper'"),
        ({"problems": None, "kinds": ["summs"]}, "sums"),
    ],
)
def test_bad_keys_are_refused(models, settings, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        frism_jax.merge(out=tmp_path / "out", donor=models.donor, base=models.base, **settings | keys)
