"""The choice of a mesh, and `frism plan`. The tests that compile need the `tpu` or `cuda` extra, and no such chip."""

import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import frism_jax
from conversion.weight_files import WeightFiles
from frism_jax.jobs.plan import assessment
from frism_jax.jobs.plan.compiler import count_collectives
from frism_jax.jobs.plan.devices import can_compile
from frism_jax.methods.recipe import parse_merge_recipe
from frism_jax.parallel.chips import CHIPS, parse_topology
from frism_jax.parallel.mesh import AXES, checked_shape, default_shape
from frism_jax.parallel.sharding import shardings
from frism_jax.planning.stage import Stage
from frism_jax.recipes import CalibrationOptions, shipped_recipes
from frism_jax.report.plan import plan_summary
from tests.helpers import oracle, tiny
from tests.helpers.cli import flags, frism


@pytest.mark.parametrize(
    "text", ["2x4x1", "2,4,1", [2, 4, 1], "data=2", "{data: 2, fsdp: 4}", {"data": -1, "fsdp": "4"}, "2x-1x1"]
)
def test_a_mesh_can_be_written_in_several_ways(text):
    assert checked_shape(parse_merge_recipe({"mesh": text}).mesh, 8) == (2, 4, 1)


@pytest.mark.parametrize("text", ["8", "2x0x4", "-1x-1x2", "model=2", "axb"])
def test_a_mesh_that_makes_no_sense_is_refused(text):
    with pytest.raises(frism_jax.InputError, match="mesh"):
        parse_merge_recipe({"mesh": text})


def test_the_default_mesh_splits_heads_only_as_far_as_the_batch_is_short():
    cases = {(8, 16, 8): (1, 8, 1), (16, 4, 4): (1, 4, 4), (8, 1, 2): (1, 4, 2), (8, 4, 3): (1, 8, 1)}
    assert {case: default_shape(*case) for case in cases} == cases


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh": "2x2x1"}, "has 4 places, but the number of devices is 8. Set mesh=1x4x2 or mesh=1x2x4"),
        ({"mesh": "1x8x1"}, "Set batch_size to 8, or set mesh=1x4x2"),
        ({"mesh": "1x4x2", "batch_size": 12, "accumulate": 2}, "Set batch_size to 8 or 16, or set mesh=1x2x4"),
        ({"accumulate": 3}, "Set accumulate to one of 1, 2, 4, or batch_size to 6"),
    ],
)
def test_a_mesh_or_batch_that_cannot_work_is_refused_before_any_model_is_looked_for(
    keys, tmp_path, monkeypatch, changes, message
):
    monkeypatch.setattr(jax, "devices", lambda: 8 * jax.local_devices())
    done = frism("merge", *flags(keys | changes | {"vlm": tmp_path / "absent"}), "--out", tmp_path / "out")
    assert done.exit_code == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_axis_that_does_not_divide_the_vocabulary_splits_the_width():
    tree = {"embed": {"embedding": np.broadcast_to(0, (151674, 3584))}, "norm": {"scale": np.zeros(3584)}}
    placed = shardings(tree, AbstractMesh((1, 8, 2), AXES))
    assert placed["embed"]["embedding"].shard_shape((151674, 3584)) == (75837, 448)
    assert placed["norm"]["scale"].shard_shape((3584,)) == (3584,)


def test_topologies():
    names = {"V5P:2x2x2": 8, "v5p-16": 8, "v5litepod-16": 16, "v6e-8": 8, "80gb": 1, "h100:24": 24, "b200:8": 8}
    names |= {"v7:2x2x1": 8, "tpu7x-16": 16, "v6e:4x4:3": 48, "v5p-16:2": 16}
    assert {name: parse_topology(name).devices for name in names} == names
    hosts = {"h100:8": 1, "h100:12": 2, "v5e:1x1": 1, "v6e:4x4:3": 12, "tpu7x:2x2x2": 2}
    assert {name: parse_topology(name).hosts for name in hosts} == hosts
    refused = {"v5p:3x3": "2x2x2", "v5q:2x2": "Did you mean", "h100:0": "1, 2, 4", "h100:8:2": "as in h100:16"}
    refused |= dict.fromkeys(["v6e:4x4:0", "v6e:4x4:two", "v6e:4x4:2:2", "v5p-16:2x2x2"], "no number of slices")
    for name, message in refused.items():
        with pytest.raises(frism_jax.InputError, match=message):
            parse_topology(name)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("The Hub was asked, or weights were opened.")

    monkeypatch.setattr("conversion.hub.download", refuse)
    monkeypatch.setattr(WeightFiles, "__init__", refuse)


NOT_FOR_A_POD = {"igvlm-smolvlm", "lsc-smolvlm", "lsc-smolvlm-drills", "lsc-smolvlm-pooled", "visionfuse-llava-7b"}
PAPER_7B = {"objective": "paper", "accumulate": 1, "max_length": 2048, "estimate": True}
PLANNED = sorted(set(shipped_recipes()) - {"qwen2.5-vl-7b", *NOT_FOR_A_POD})
OTHER_SIZES = {
    "qwen3-vl-30b-a3b",
    "gemma-3-27b",
    "mistral-small-24b",
    "phi-4-multimodal",
    "qwen2.5-vl-3b",
    "igvlm-vicuna-13b",
}


@pytest.mark.parametrize("name", tiny.mostly_slow(PLANNED, *(set(PLANNED) - OTHER_SIZES)))
def test_shipped_recipes_are_planned_offline(offline, name):
    result = frism_jax.plan(name, topology="h100:8", estimate=True)
    billions = {"smolvlm-256m": 0.256, "qwen2.5-vl-3b": 3.75, "qwen2.5-vl-32b": 33.5, "internvl3-8b": 7.94}
    billions |= {"igvlm-vicuna-7b": 7.06, "igvlm-vicuna-13b": 13.35, "igvlm-qwen2.5-3b": 3.4}
    billions |= {"mistral-small-24b": 24.0, "phi-4-multimodal": 4.26, "qwen3-vl-30b-a3b": 31.07, "gemma-3-27b": 27.43}
    assert result["parameters"] / 1e9 == pytest.approx(billions[name], rel=0.005)
    assert result["fits"] and result["estimate"]


def test_7b_fits_one_80_gb_gpu_and_a_smaller_one_at_the_rank_that_is_named(offline):
    large, small = (frism_jax.plan("qwen2.5-vl-7b", topology=name, **PAPER_7B) for name in ("80gb", "40gb"))
    assert large["fits"] and large["rank"] is None and large["peak_bytes_per_device"] < large["hbm_bytes_per_device"]
    # Weights, and a basis as large as the projections plus a square on each one's smaller side, two bytes each.
    projections, squares = 3584 * (2 * 3584 + 2 * 512 + 3 * 18944), 5 * 3584**2 + 2 * 512**2
    frozen = 2 * (large["parameters"] + 28 * (projections + squares))
    assert large["stages"]["training"]["frozen_bytes"] == pytest.approx(frozen, rel=1e-3)
    assert large["largest_file_bytes"] == 4 * 28 * squares  # The gates file has the vectors in float32.
    assert not small["fits"] and small["smallest_fitting"] == "a100-40gb:2"
    assert "it fits here with --set top_directions=64." in "".join(plan_summary(small))
    assert frism_jax.plan("qwen2.5-vl-7b", topology="40gb", rank=small["rank_that_fits"], **PAPER_7B)["fits"]


def test_a_lone_postfix_is_planned_with_the_keys_and_values_that_it_keeps(offline):
    keys = {"llm_tuning": "frozen", "as_adapter": False, "contrastive": 0, "max_length": 512}
    keys |= {"topology": "80gb", "estimate": True}
    after, before = (
        frism_jax.plan("lsc-smolvlm", **keys, **{side: 4})["stages"]["training"] for side in ("postfix", "prefix")
    )
    # For each token of 4 rows: bfloat16 keys and values of 30 layers, and four float32 scores in 9 heads for 11 tokens.
    assert after["temporary_bytes"] - before["temporary_bytes"] == 4 * 512 * (2 * 2 * 30 * 192 + 4 * 4 * 9 * 11)


def test_lengths_come_from_the_data(models, tmp_path):
    questions = ["Why?", "What is it?", "A much longer question, " * 9]
    rows = [{"image": f"{index}.png", "question": question} for index, question in enumerate(questions)]
    for index, row in enumerate(rows):
        tiny.noise_image(index).save(tmp_path / row["image"])
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = models._asdict() | {"objective": "paper"}
    (tmp_path / "recipe.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    done = frism(
        "plan", tmp_path / "recipe.yaml", "--topology", "v6e:2x2", "--estimate", "--data", tmp_path / "a.jsonl"
    )
    inputs = oracle.process(frism_jax.load(models.vlm).processor, [(questions[2], [tiny.noise_image(0)])])
    length = -(-(inputs["input_ids"].shape[1] + CalibrationOptions.max_new_tokens) // 8) * 8
    assert f"4 rows of {length} tokens (the longest example in the data)" in done.stdout
    assert "This is an estimate." in done.stdout


def test_a_shared_program_is_compiled_once_and_a_refused_one_fails_its_stage(monkeypatch):
    small, large = (jax.jit(jax.numpy.negative).trace(np.zeros(size, np.float32)) for size in (2, 3))
    compiled_sizes = []

    def compile_program(lowered, platform):
        compiled_sizes.append(lowered.out_info.shape[0])
        return "report" if lowered.out_info.shape == (2,) else None

    monkeypatch.setattr(assessment, "compile_program", compile_program)
    programs = {"export": [large, small], "training": [small], "control": [small]}
    stages = {name: Stage(0, 0, 0, traced.copy) for name, traced in programs.items()}
    assert assessment._compile_stages(stages, CHIPS["h100"]) == {"training": ["report"], "control": ["report"]}
    assert sorted(compiled_sizes) == [2, 3]


def test_collectives_are_counted_once_per_iteration_of_their_loop():
    hlo = """
%fused (x: bf16[2,8]) -> bf16[8,8] {
  ROOT %g = bf16[8,8]{1,0} all-gather(%x), dimensions={0}
}
%body (x: (s32[])) -> (s32[]) {
  %k = f32[4] custom-call(%x), frontend_attributes={kernel={
}}, metadata={}
  %f = bf16[8,8]{1,0} fusion(%x), kind=kCustom, calls=%fused
  %s = (f32[4], f32[4]) collective-permute-start(%y)
  %d = f32[4]{0} collective-permute-done(%s)
}
%test (x: (s32[])) -> pred[] {
  %n = s32[] constant(5)
}
ENTRY %main (x: f32[]) -> f32[] {
  %w = (s32[]) while(%t), condition=%test, body=%body
  ROOT %r = (f32[], f32[3]{0}) all-reduce(%x, %y), replica_groups={}
}
"""
    assert count_collectives(hlo) == {
        "all-gather": {"count": 5, "bytes": 640},
        "all-reduce": {"count": 1, "bytes": 16},
        "collective-permute": {"count": 5, "bytes": 80},
    }


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
@pytest.mark.parametrize("topology", ["v5p:2x2x2", "v6e:4x4"])
def test_the_full_rank_32b_step_compiles_and_fits(topology, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    alone = ["unshare", "-n"] if subprocess.run("unshare -n true", shell=True, check=False).returncode == 0 else []
    command = [*alone, sys.executable, "-m", "frism_jax", "plan", "qwen2.5-vl-32b", "--topology", topology, "--json"]
    command += flags({"objective": "paper", "accumulate": 1, "max_length": 2048})
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["compiled"] and result["fits"] and result["attention"] == "splash"
    assert (result["rank"], result["batch_size"], result["length"]) == (None, 16, 2048)
    assert result["peak_bytes_per_device"] < 0.8 * result["hbm_bytes_per_device"]
    assert result["frozen_bytes_per_parameter"] <= 7
    assert result["largest_replicated_bytes"] < 10**7
    assert result["step_result_bytes"] < 10**8  # The gates and their moments, and no weight's gradient.
    assert result["collectives_per_step"]["all-gather"]["count"] >= 64


def compiled_for_gpus(recipe, topology, monkeypatch):
    if not can_compile(parse_topology(topology)):
        pytest.skip("needs the cuda extra")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    command = [sys.executable, "-m", "frism_jax", "plan", recipe, "--topology", topology, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["compiled"] and result["attention"] == "cudnn"
    return result


@pytest.mark.slow
def test_the_7b_recipe_compiles_and_fits_one_40_gb_gpu(monkeypatch):
    assert compiled_for_gpus("qwen2.5-vl-7b", "40gb", monkeypatch)["fits"]


@pytest.mark.slow
def test_32b_decodes_many_long_sequences_on_eight_h100s_without_moving_its_weights(monkeypatch):
    result = compiled_for_gpus("qwen2.5-vl-32b", "h100:8", monkeypatch)
    assert result["fits"] and result["decoding"]["sequences_of_4096_tokens"] >= 64
    assert 64 * result["decoding"]["exchanged_bytes_per_token"] < 10**8
