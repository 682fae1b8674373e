"""A loaded `Model` in place of a path, and rows in place of a data file."""

import json
import runpy
import shutil
from pathlib import Path

import datasets
import jax
import numpy as np
import pytest

import frism_jax
from frism_jax.models.soft_prompt import SoftPrompt
from tests.helpers import oracle, tiny
from tests.helpers.fusion import on_base

SHORT = {"max_new_tokens": 4, "split_images": False}
IMAGES = [tiny.noise_image(seed) for seed in range(4)]


def changed(model, part, seed=0):
    """The model with noise on one part. bfloat16 holds the new values exactly, so that saving does not round them."""
    rng = np.random.default_rng(seed)

    def with_noise(leaf):
        noisy = np.asarray(leaf) + 0.05 * rng.standard_normal(leaf.shape, np.float32)
        return jax.device_put(noisy.astype("bfloat16").astype(leaf.dtype), leaf.sharding)

    return model.replace(params=model.params | {part: jax.tree.map(with_noise, model.params[part])})


def replies(model, data, **keys):
    return [answer["token_ids"] for answer in frism_jax.generate(model, data=data, **SHORT, **keys)["answers"]]


def scores(result):
    return {key: result[key] for key in ("accuracy", "low", "high", "n", "mean_tokens")}


@pytest.fixture(scope="module")
def vlm(models):
    return frism_jax.load(models.vlm)


@pytest.fixture(scope="module")
def edited(vlm, tmp_path_factory):
    """A VLM with a changed decoder and tower, and its saved copy."""
    model = changed(changed(vlm, "decoder"), "vision")
    return model, frism_jax.save(model, tmp_path_factory.mktemp("edited") / "model")


@pytest.fixture(scope="module")
def rows(edited):
    """The right answers are the saved copy's replies. Ten votes make it VQA, which compares whole replies."""
    asked = [{"image": image, "question": "Why?"} for image in IMAGES]
    answers = frism_jax.generate(edited[1], data=asked, **SHORT)["answers"]
    return [row | {"answers": [answer["text"] + "."] * 10} for row, answer in zip(asked, answers, strict=True)]


def test_a_changed_model_answers_and_scores_as_its_saved_copy(vlm, edited, rows, tmp_path):
    model, saved = edited
    assert replies(model, rows, cache_dir=tmp_path / "cache") == replies(saved, rows) != replies(vlm, rows)
    result = frism_jax.eval(model, against=vlm, data=rows, out=tmp_path / "out", **SHORT)
    assert scores(result) == scores(frism_jax.eval(saved, data=rows, **SHORT))
    assert result["accuracy"] > 0.7 > result["against"]["accuracy"]
    inputs = json.loads((tmp_path / "out/frism/record.json").read_text())["inputs"]
    assert inputs["model"] != inputs["against"] and all(name.startswith("memory:") for name in inputs.values())


@pytest.mark.parametrize("part", ["decoder", "vision"])
def test_two_models_from_one_checkpoint_share_no_cached_result(vlm, rows, tmp_path, part):
    def predictions(model, name, cache):
        frism_jax.eval(model, data=rows, out=tmp_path / name, cache_dir=tmp_path / cache, **SHORT)
        lines = (tmp_path / name / "predictions.jsonl").read_text().splitlines()
        return [json.loads(line)["token_ids"] for line in lines]

    first, second = changed(vlm, part, seed=1), changed(vlm, part, seed=2)
    assert predictions(first, "a", "shared") != predictions(second, "b", "shared") == predictions(second, "c", "fresh")


def test_rows_and_a_dataset_score_as_a_file(edited, rows, tmp_path):
    in_file = []
    for index, row in enumerate(rows):
        row["image"].save(tmp_path / f"{index}.png")
        in_file.append(row | {"image": str(tmp_path / f"{index}.png")})
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, in_file)))
    as_bytes = [row | {"image": Path(row["image"]).read_bytes()} for row in in_file]
    expected = scores(frism_jax.eval(edited[0], data=tmp_path / "data.jsonl", **SHORT))
    assert expected["accuracy"] > 0.7
    for data in (rows, in_file, as_bytes, datasets.Dataset.from_list(rows)):
        assert scores(frism_jax.eval(edited[0], data=data, **SHORT)) == expected


def test_changed_models_merge_to_the_bytes_of_their_saved_copies(edited, models, tmp_path):
    """The donor and its base come from one checkpoint, so only their parameters tell them apart."""
    base = frism_jax.load(models.base)
    donor = changed(base, "decoder")
    saved_donor = frism_jax.save(donor, tmp_path / "donor")
    keys = {"method": "task_arithmetic", "scale": 0.5}
    frism_jax.merge(out=tmp_path / "files", vlm=edited[1], donor=saved_donor, base=models.base, **keys)
    frism_jax.merge(out=tmp_path / "memory", vlm=edited[0], donor=donor, base=base, **keys)
    assert not oracle.changed_tensors(tmp_path / "memory", tmp_path / "files")
    assert oracle.changed_tensors(tmp_path / "memory", edited[1])
    with pytest.raises(frism_jax.InputError, match="memory"):
        frism_jax.merge(tmp_path / "memory/frism/recipe.yaml", out=tmp_path / "again")

    in_memory = frism_jax.inspect(vlm=edited[0], donor=donor, base=base, layers=0)
    assert (
        in_memory["matrices"]
        == frism_jax.inspect(vlm=edited[1], donor=saved_donor, base=models.base, layers=0)["matrices"]
    )


def test_a_search_takes_models_and_rows(edited, rows, models, tmp_path):
    model, saved = edited
    keys = {"base": models.base, "split_images": False, "space": {"method": "task_arithmetic", "scale": 0.1}}
    keys["reasoning"] = {"data": rows, "max_new_tokens": 4}
    keys["perception"] = [{"data": rows, "max_new_tokens": 4}]
    donor = frism_jax.load(models.donor)
    result = frism_jax.search(out=tmp_path / "out", vlm=model, donor=donor, max_perception_loss=1, **keys)
    assert result["vlm"]["test"]["reasoning"]["accuracy"] == 1
    assert all(map(oracle.is_merged, oracle.changed_tensors(tmp_path / "out", saved)))


def test_a_changed_model_is_fused_as_its_saved_copy(models, tmp_path):
    first, second = (on_base(models.vlm, models.base, tmp_path / f"member-{seed}", seed) for seed in range(2))
    member = changed(frism_jax.load(second), "vision")
    keys = {"base": models.base, "check": "weights"}
    frism_jax.fuse(out=tmp_path / "memory", member=[frism_jax.load(first), member], **keys)
    frism_jax.fuse(out=tmp_path / "files", member=[first, frism_jax.save(member, tmp_path / "saved")], **keys)
    for part in (".", "visionfuse/member-2"):
        assert not oracle.changed_tensors(tmp_path / "memory" / part, tmp_path / "files" / part)


def test_training_starts_from_the_present_parameters(edited, tmp_path):
    model, saved = edited
    data = [{"image": image, "question": "Why?", "answer": "So."} for image in IMAGES]
    keys = {"method": "finetune", "train_projector": True, "steps": 1, "batch_size": 2, "split_images": False}
    frism_jax.train(out=tmp_path / "out", vlm=model, data=data, out_dtype="bfloat16", **keys)
    trained = oracle.changed_tensors(tmp_path / "out", saved)
    assert trained == {"model.connector.modality_projection.proj.weight"}


def test_a_soft_prompt_that_was_never_saved_is_run_and_is_not_dropped_by_a_merge(vlm, rows, models, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((4, vlm.config.decoder.width), np.float32)
    model = vlm.replace(soft=SoftPrompt.from_vectors(vectors, 2))
    saved = frism_jax.save(model, tmp_path / "saved")
    assert replies(model, rows) == replies(saved, rows) != replies(vlm, rows)

    keys = models._asdict() | {"method": "task_arithmetic", "scale": 0.1}
    with pytest.raises(frism_jax.InputError, match=r"soft prompt .* frism_jax\.save"):
        frism_jax.merge(out=tmp_path / "out", **keys | {"vlm": model})
    frism_jax.merge(out=tmp_path / "out", **keys | {"vlm": frism_jax.load(saved)})
    np.testing.assert_array_equal(np.concatenate(frism_jax.load(tmp_path / "out").soft), vectors)


def test_what_cannot_take_a_model_says_so(vlm, rows, models, tmp_path):
    with pytest.raises(frism_jax.InputError, match="loaded already"):
        frism_jax.eval(vlm, data=rows, compute_dtype="bfloat16")
    with pytest.raises(frism_jax.InputError, match="files of saved replies"):
        frism_jax.eval(predictions=tmp_path / "replies.jsonl", against=vlm, data=rows)
    with pytest.raises(frism_jax.InputError, match="gates cannot be a loaded Model"):
        frism_jax.merge(out=tmp_path / "out", gates=vlm)
    with pytest.raises(frism_jax.InputError, match="a loaded Model has none"):
        frism_jax.convert(vlm, tmp_path / "out", to="orbax")


def test_an_output_cannot_replace_the_folder_of_a_loaded_model(edited, models, tmp_path):
    folder = shutil.copytree(edited[1], tmp_path / "model")
    keys = models._asdict() | {"vlm": frism_jax.load(folder), "method": "task_arithmetic"}
    with pytest.raises(frism_jax.InputError, match="would replace an input"):
        frism_jax.merge(out=folder, overwrite=True, **keys)


def test_the_example_scores_a_merge_and_writes_no_model(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRISM_CACHE", str(tmp_path / "cache"))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/score_in_memory.py"))
    result = example["main"](*models)
    assert result["n"] == 8 and result["model"] != result["against"]["model"]
    assert sorted(line.partition(":")[0] for line in capsys.readouterr().out.splitlines()) == ["adding", "seeing"]
    assert len(list(tmp_path.glob("cache/*/answers/*"))) == 2 * 8 and not list(tmp_path.rglob("*.safetensors"))
