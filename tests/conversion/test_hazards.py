"""Checkpoints as they come in practice. A faulty one is put before every command that could read it."""

import json
import shutil
import tracemalloc

import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import frism_jax
from conversion import source, workers
from tests.helpers import oracle, tiny
from tests.helpers.checkpoints import EMBEDDING, HEAD, renumbered
from tests.helpers.cli import frism, in_a_process
from tests.helpers.commands import command
from tests.helpers.tiny import tensors_of

UP = "model.text_model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard_of(folder):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][UP]


def edit_shard(folder, change):
    tensors = {name: value.clone() for name, value in load_file(shard_of(folder)).items()}
    change(tensors)
    save_file(tensors, shard_of(folder), {"format": "pt"})


def _quantised(level, method):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (config[level] if level else config)["quantization_config"] = {"quant_method": method}
        edit_json(folder / "config.json", **config)

    return edit


def _gguf_alone(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")


def _with_an_adapter(folder):
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(b"")


FAULTS = {
    "missing": (lambda f: shard_of(f).unlink(), "{shard} is missing"),
    "cut": (lambda f: shard_of(f).write_bytes(shard_of(f).read_bytes()[:-2]), "{shard} is cut short"),
    "pointer": (lambda f: shard_of(f).write_text("version https://git-lfs.github.com/spec/v1"), "{shard} is a Git LFS"),
    "outside": (lambda f: edit_json(f / INDEX, weight_map={UP: "../a.safetensors"}), "../a.safetensors, outside"),
    "nan": (lambda f: edit_shard(f, lambda t: t[UP][-1].fill_(torch.nan)), UP),
    "infinity": (lambda f: edit_shard(f, lambda t: t[UP][-1].fill_(-torch.inf)), UP),
    "twice": (lambda f: edit_shard(f, lambda t: t.update({HEAD: torch.zeros(1)})), f"{HEAD} is in both"),
    "gptq": (_quantised(None, "gptq"), "full-precision"),
    "awq, nested": (_quantised("text_config", "awq"), "full-precision"),
    "gptq, unmarked": (lambda f: edit_shard(f, lambda t: t.update({"a.qweight": torch.zeros(1)})), "full-precision"),
    "bitsandbytes": (lambda f: edit_shard(f, lambda t: t.update({UP: t[UP].to(torch.int8)})), "full-precision"),
    "fp8": (lambda f: edit_shard(f, lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)})), "full-precision"),
    "gguf": (_gguf_alone, "full-precision"),
    "other file": (lambda f: edit_json(f / "config.json", transformers_weights="b.safetensors"), "b.safetensors"),
    "adapter too": (_with_an_adapter, "both whole weights and a PEFT adapter"),
}


COMMANDS = ["merge", "frism", "convert", "generate", "eval", "diagnose", "train", "fuse", "inspect", "verify"]


@pytest.mark.parametrize(
    "case",
    tiny.mostly_slow(
        [(name, fault) for name in COMMANDS for fault in FAULTS],
        *(("merge", fault) for fault in FAULTS),
        *((name, fault) for name in COMMANDS for fault in ("cut", "nan")),
    ),
    ids="-".join,
)
def test_a_faulty_checkpoint_is_refused_and_leaves_nothing(models, tmp_path, case):
    name, fault = case
    (damage, message), model = FAULTS[fault], shutil.copytree(models.vlm, tmp_path / "model")
    message = message.format(shard=shard_of(model).name)
    damage(model)
    done = frism(*command(name, model, models, tmp_path / "out"))
    assert done.exit_code == 2 and message in " ".join(done.stderr.split()), done.output
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("generate", "verify")])
def test_no_command_replaces_an_input_or_a_folder_that_exists(models, tmp_path, name):
    model = frism_jax.save(frism_jax.load(models.vlm), tmp_path / "model")  # An output, which could be replaced.
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("")
    before = sorted(tmp_path.rglob("*"))
    assert "an input" in frism(*command(name, model, models, model), "--overwrite").stderr
    assert "exists already" in frism(*command(name, model, models, tmp_path / "mine"), "--overwrite").stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_a_gguf_file_is_refused(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(frism_jax.InputError, match="full-precision"):
        frism_jax.load(tmp_path / "model.gguf")


@pytest.fixture
def plain(models, tmp_path):
    return {**models._asdict(), "method": "task_arithmetic", "out": tmp_path / "out"}


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({"hidden_size": 64}, {}, "owner/vlm and owner/donor do not fit: hidden_size is 32 against 64"),
        ({"num_hidden_layers": 4}, {}, "owner/vlm and owner/donor do not fit: num_hidden_layers is 3 against 4"),
        ({}, {"method": "tise"}, "'tise'. Did you mean 'ties'"),
        ({}, {"method": "frism", "vlm": "owner/odd"}, "owner/odd is of the family 'odd'"),
    ],
)
def test_a_misfit_is_refused_before_any_weights_are_downloaded(
    plain, models, tmp_path, monkeypatch, config, keys, message
):
    folders = {"vlm": models.vlm, "base": models.base}
    folders["donor"] = tiny.reconfigured(models.donor, tmp_path / "donor", **config)
    folders["odd"] = tiny.reconfigured(models.vlm, tmp_path / "odd", model_type="odd")
    asked = []

    def download(repo, revision, allow_patterns):
        asked.extend(allow_patterns)
        return folders[repo.removeprefix("owner/")]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.merge(**plain | {name: f"owner/{name}" for name in models._fields} | keys)
    assert not any("safetensors" in pattern or "bin" in pattern for pattern in asked)
    frism_jax.merge(**plain | {"vlm": "owner/vlm"})
    assert any("safetensors" in pattern for pattern in asked)


def test_a_donor_with_no_tensor_in_common_is_refused(plain, models, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "proj" in name]:
            tensors[name.replace("proj", "dense")] = tensors.pop(name)

    with pytest.raises(frism_jax.InputError, match=f"{models.vlm} and .*other do not fit: the second has no tensor"):
        frism_jax.merge(**plain | {"donor": tiny.edited(models.donor, tmp_path / "other", rename)})


def test_a_clash_of_tokens_is_reported_though_the_embeddings_stay(plain, models, tmp_path):
    result = frism_jax.merge(**plain | {"donor": renumbered(models.donor, tmp_path / "donor")})
    assert sum("disagree on 2 ids" in warning for warning in result["warnings"]) == 1
    assert not {EMBEDDING, HEAD} & oracle.changed_tensors(plain["out"], models.vlm)


def test_side_files_are_the_vlms_and_its_code_is_not_run(plain, models, tmp_path):
    vlm = tiny.reconfigured(models.vlm, tmp_path / "vlm", auto_map={"AutoConfig": "custom.Config"})
    (vlm / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for stale in ("pytorch_model.bin", "pytorch_model.bin.index.json", "old.safetensors"):
        (vlm / stale).write_text("stale")
    rope = {"rope_type": "default", "rope_theta": 9.0}
    donor = tiny.reconfigured(models.donor, tmp_path / "donor", eos_token_id=1, rope_parameters=rope)
    result = frism_jax.merge(**plain | {"vlm": vlm, "donor": donor})
    assert any("rope theta 9.0" in warning for warning in result["warnings"])
    side = {path.name for path in vlm.iterdir() if "safetensors" not in path.name and ".bin" not in path.name}
    assert {path.name for path in plain["out"].iterdir()} - side == {
        "model.safetensors",
        "README.md",
        "report.html",
        "frism",
    }
    assert all((plain["out"] / name).read_bytes() == (vlm / name).read_bytes() for name in side) and "custom.py" in side
    assert frism_jax.load(plain["out"]).processor and not (tmp_path / "ran").exists()


def test_a_tied_vlm_stays_tied_under_an_untied_donor(vlms, tmp_path):
    vlm, base = vlms("qwen2_5_vl"), tmp_path / "base"
    text = transformers.AutoConfig.from_pretrained(vlm).get_text_config()
    sizes = {key: getattr(text, key) for key in tiny.DECODER if key.endswith(("size", "layers", "heads"))}
    tiny.build_llm(base, kind="qwen2", tie_word_embeddings=False, **sizes)
    donor = tiny.tuned(base, tmp_path / "donor", 0)
    frism_jax.merge(out=tmp_path / "out", vlm=vlm, donor=donor, base=base, method="task_arithmetic", modules="all")
    assert tensors_of(tmp_path / "out").keys() == tensors_of(vlm).keys()
    theirs = oracle.load_vlm(tmp_path / "out")
    assert theirs.lm_head.weight is theirs.get_input_embeddings().weight
    assert not torch.equal(theirs.lm_head.weight, oracle.load_vlm(vlm).lm_head.weight)


def test_a_head_that_differs_only_in_its_last_row_is_not_tied(tmp_path):
    def add_head(tensors):
        tensors[HEAD] = tensors["model.embed_tokens.weight"].clone()
        tensors[HEAD][-1] += 1

    base = tiny.edited(tiny.build_llm(tmp_path / "tied", vocab_size=40_000), tmp_path / "base", add_head)
    keys = {"method": "task_arithmetic", "modules": "embedding"}
    frism_jax.merge(out=tmp_path / "out", vlm=base, donor=tiny.tuned(base, tmp_path / "donor", 0), base=base, **keys)
    assert oracle.changed_tensors(tmp_path / "out", base) == {"model.embed_tokens.weight"}


def test_a_shared_head_in_a_bin_file_is_kept_if_the_config_does_not_tie_it(models, tmp_path):
    folder, tensors = (
        tiny.reconfigured(models.base, tmp_path / "old", tie_word_embeddings=False),
        tensors_of(models.base),
    )
    (folder / "model.safetensors").unlink()
    torch.save(tensors | {HEAD: tensors["model.embed_tokens.weight"]}, folder / "pytorch_model.bin")
    saved = tensors_of(frism_jax.save(frism_jax.load(folder), tmp_path / "new"))
    assert oracle.same_bits(saved[HEAD], tensors["model.embed_tokens.weight"])


def test_a_tensor_that_the_index_omits_is_read_as_transformers_reads_it(plain, models, tmp_path):
    vlm = shutil.copytree(models.vlm, tmp_path / "vlm")
    listed = json.loads((vlm / INDEX).read_text())["weight_map"]
    edit_json(vlm / INDEX, weight_map={name: shard for name, shard in listed.items() if name != UP})
    edit_json(vlm / "config.json", transformers_weights=INDEX)
    frism_jax.merge(**plain | {"vlm": vlm}, out_dtype="float32")
    before, after = (oracle.load_vlm(folder).state_dict()[UP] for folder in (vlm, plain["out"]))
    torch.testing.assert_close(after - before, oracle.deltas(models.donor, models.base)[UP])
    assert tensors_of(plain["out"]).keys() == listed.keys()


def test_a_stored_mask_may_hold_infinity(models, tmp_path):
    name, mask = "model.layers.0.self_attn.masked_bias", torch.tensor(-torch.inf, dtype=torch.float16)
    folder = tiny.edited(models.base, tmp_path / "base", lambda t: t.update({name: mask}))
    frism_jax.merge(out=tmp_path / "out", vlm=folder, donor=models.donor, base=models.base, method="task_arithmetic")
    assert tensors_of(tmp_path / "out")[name] == mask


def test_a_cached_model_without_its_template_is_refused_offline(models, tmp_path, monkeypatch):
    folder = shutil.copytree(models.base, tmp_path / "commit")
    tree = [huggingface_hub.RepoFile(path=path.name, size=1, oid="") for path in folder.iterdir()]

    def offline(*args, **kwargs):
        raise errors.IncompleteSnapshotError("README.md is missing", str(folder))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *args, **kwargs: tree)
    assert source.locate("owner/model").folder == folder
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(frism_jax.InputError, match=r"lacks chat_template\.jinja"):
        source.locate("owner/model")


def test_an_adapter_that_reaches_the_tower_is_a_donor(vlms, tmp_path):
    vlm, config = vlms("llava"), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(oracle.load_vlm(vlm), config)).save_pretrained(tmp_path / "lora")
    keys = {"method": "task_arithmetic", "modules": "all,rest", "out_dtype": "float32"}
    frism_jax.merge(out=tmp_path / "out", vlm=vlm, donor=tmp_path / "lora", **keys)
    torch.testing.assert_close(oracle.load_vlm(tmp_path / "out").state_dict(), adapted.merge_and_unload().state_dict())


def test_the_template_in_the_processors_config_rules(vlms, tmp_path):
    folder = shutil.copytree(vlms("qwen2_vl"), tmp_path / "vlm")
    (folder / "processor_config.json").write_text(json.dumps({"chat_template": "Mine"}))
    assert transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"] == "Mine"
    assert frism_jax.load(folder).processor.chat_template == "Mine"


def test_bfloat16_is_exact_in_a_process_without_torch(models):
    code = (
        "import sys, tests.helpers.no_torch; from conversion.checkpoint import Checkpoint; "
        "from conversion.source import locate; "
        "print(Checkpoint(locate(sys.argv[1])).read(sys.argv[2]).astype(float).tolist())"
    )
    assert json.loads(in_a_process(code, models.vlm, UP).stdout) == tensors_of(models.vlm)[UP].tolist()


def test_the_arrays_that_a_merge_holds_do_not_grow_with_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "thread_count", lambda job_bytes: 1)
    peaks = []
    for number, depth in enumerate((1, 1, 8)):  # The first run imports and compiles.
        base = tiny.build_llm(
            tmp_path / f"base{number}", hidden_size=256, intermediate_size=1024, num_hidden_layers=depth
        )
        donor = tiny.tuned(base, tmp_path / f"donor{number}", 0, 0.01)
        tracemalloc.start()
        frism_jax.merge(out=tmp_path / str(number), vlm=base, donor=donor, base=base, method="task_arithmetic")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (base / "model.safetensors").stat().st_size / 4


def test_a_models_name_stays_text_in_the_report(plain, models, tmp_path):
    frism_jax.merge(**plain | {"donor": shutil.copytree(models.donor, tmp_path / "<script>=1+1")})
    page = (plain["out"] / "report.html").read_text()
    assert "&lt;script&gt;=1+1" in page and "<script" not in page
