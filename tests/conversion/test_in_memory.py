"""Weights in memory, under a name that stands wherever a model's path goes."""

import collections
import json
import shutil

import numpy as np
import pytest

import frism_jax
from conversion.adapter import locate_runnable
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.record import write_record
from conversion.source import in_memory, locate, same_model
from frism_jax.merging.thinking_tags import tags_merged_into
from tests.helpers import oracle


class Scaled:
    """The tensors of a folder times a factor. It counts how often each is computed."""

    def __init__(self, folder, factor=1):
        self.checkpoint = Checkpoint(locate(folder))
        self.specs = self.checkpoint.specs
        self.factor = factor
        self.reads = collections.Counter()

    def read(self, name):
        self.reads[name] += 1
        return self.checkpoint.read(name) * self.specs[name].dtype.type(self.factor)


def test_the_name_finds_another_model_with_the_same_side_files(models):
    origin, tensors = locate(models.vlm), Scaled(models.vlm, 2)
    with in_memory(origin, tensors, "doubled") as name, in_memory(origin, Scaled(models.vlm, 4), "other") as other:
        source = locate(name)
        assert source == locate_runnable(name) == locate(source.pinned)
        assert source.config == origin.config
        assert [path.name for path in source.side_files()] == [path.name for path in origin.side_files()]
        for attribute in ("folder", "weights_folder", "pinned"):
            assert len({getattr(model, attribute) for model in (source, origin, locate(other))}) == 3
        assert same_model(name, name) and not same_model(name, other) and not same_model(name, str(models.vlm))
        checkpoint = Checkpoint(source)
        assert checkpoint.fingerprint == "doubled"
        for tensor in tensors.specs:
            np.testing.assert_array_equal(checkpoint.read(tensor), 2 * tensors.checkpoint.read(tensor))


def test_the_name_lasts_until_its_last_context_closes(models):
    origin, tensors = locate(models.base), Scaled(models.base)
    with in_memory(origin, tensors, "same") as name:
        source = locate(name)
        with in_memory(origin, tensors, "same") as again:
            assert locate(again).folder == source.folder
        assert locate(name) == source
    with pytest.raises(InputError, match="was in the memory of a Python program"):
        locate(name)


def test_a_pass_over_two_tensors_side_by_side_computes_each_once(models):
    tensors = Scaled(models.base)
    pair = [f"model.layers.0.mlp.{module}.weight" for module in ("up_proj", "gate_proj")]
    chunks = tensors.specs[pair[0]].chunks(200)
    assert len(chunks) > 2
    with in_memory(locate(models.base), tensors, "same") as name:
        checkpoint = Checkpoint(locate(name))
        for rows in chunks:
            for tensor in pair:
                expected = tensors.checkpoint.read_rows(tensor, rows)
                np.testing.assert_array_equal(checkpoint.read_rows(tensor, rows), expected)
    assert tensors.reads == dict.fromkeys(pair, 1)


def test_a_merge_reads_it_and_says_so_without_a_path(models, tmp_path):
    keys = {"vlm": models.vlm, "base": models.base, "method": "task_arithmetic"}
    frism_jax.merge(out=tmp_path / "expected", donor=models.donor, **keys)
    # The donor's weights with the base's files: taken for the base, it would be refused as nothing to inject.
    with in_memory(locate(models.base), Scaled(models.donor), "donor") as name:
        scratch = locate(name).folder
        frism_jax.merge(out=tmp_path / "out", donor=name, **keys)
    out = tmp_path / "out"
    assert not oracle.changed_tensors(tmp_path / "expected", out)
    assert name.startswith(f"memory:{models.base.name}#")
    assert json.loads((out / "frism/record.json").read_text())["recipe"]["donor"] == [name]
    assert f"a model in memory, derived from `{models.base.name}`" in (out / "README.md").read_text()
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not any(str(folder).encode() in path.read_bytes() for folder in (models.base.parent, scratch.parent))


def test_an_output_does_not_replace_the_folder_that_it_came_from(models, tmp_path):
    keys = {"donor": models.donor, "base": models.base, "method": "task_arithmetic", "out": tmp_path / "out"}
    frism_jax.merge(vlm=models.vlm, **keys)
    with (
        in_memory(locate(tmp_path / "out"), Scaled(tmp_path / "out"), "merged") as name,
        pytest.raises(InputError, match="would replace an input"),
    ):
        frism_jax.merge(vlm=name, overwrite=True, **keys)


def test_weights_widened_to_float32_are_declared_so_in_a_merge(models, tmp_path):
    keys = {"donor": models.donor, "base": models.base, "method": "task_arithmetic"}
    frism_jax.merge(vlm=models.vlm, out=tmp_path / "narrow", out_dtype="bfloat16", **keys)
    frism_jax.merge(vlm=models.vlm, out=tmp_path / "wide", out_dtype="float32", **keys)
    with in_memory(locate(tmp_path / "narrow"), Scaled(tmp_path / "wide"), "widened") as name:
        frism_jax.merge(vlm=name, out=tmp_path / "out", **keys)
    assert locate(tmp_path / "out").config["dtype"] == "float32"
    assert locate(tmp_path / "narrow").config["dtype"] == "bfloat16"


def test_it_inherits_the_record_of_the_folder_that_it_came_from(models, tmp_path):
    origin = shutil.copytree(models.base, tmp_path / "origin")
    write_record(origin, "save", thinking_tokens={"7": "</think>"})
    with in_memory(locate(origin), Scaled(origin), "same") as name:
        assert tags_merged_into(locate(name)) == {7: "</think>"}
