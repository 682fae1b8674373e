"""`frism inspect`."""

import json

import numpy as np
import pytest

import frism_jax
from tests.helpers import reference, tiny
from tests.helpers.checkpoints import renumbered
from tests.helpers.cli import frism


def test_it_finds_the_base_and_measures_as_float64_does(models, more, tmp_path):
    wide = tiny.build_llm(tmp_path / "wide", hidden_size=64)
    bases = [more.base, wide, models.donor, models.base]
    result = frism_jax.inspect(vlm=models.vlm, donor=models.donor, base=bases, vlm_base=more.vlm_base, directions=4)
    assert result["fits"] and result["base"] == str(models.base)
    assert [base["fits"] for base in result["bases"]] == [True, False, True, True]
    assert any("equals the donor" in warning for warning in result["warnings"])

    deltas, vlm_deltas = reference.deltas(models.donor, models.base), reference.deltas(models.vlm, more.vlm_base)
    vlm = reference.arrays(models.vlm)
    distance = (sum(np.sum(d**2) for d in deltas.values()) / sum(np.sum(vlm[name] ** 2) for name in deltas)) ** 0.5
    assert result["bases"][-1]["donor_distance"] == pytest.approx(distance, rel=1e-5)
    assert len(result["matrices"]) == 21
    for row in result["matrices"]:
        name = row["name"].replace("text_model.", "")
        norms = [np.linalg.norm(delta[name]) / np.linalg.norm(vlm[name]) for delta in (deltas, vlm_deltas)]
        assert [row["delta_norm"], row["vlm_delta_norm"]] == pytest.approx(norms, rel=1e-5)
        (_, values, theirs), (_, _, ours) = np.linalg.svd(deltas[name]), np.linalg.svd(vlm_deltas[name])
        assert row["overlap"] == pytest.approx(np.sum((ours[:4] @ theirs[:4].T) ** 2) / 4, abs=1e-4)
        count = row["directions_90"]
        assert np.sum(values[: count - 1] ** 2) < 0.9 * np.sum(values**2) <= np.sum(values[:count] ** 2)


def test_the_disk_that_it_names_is_what_a_merge_writes(models, merged):
    disk = frism_jax.inspect(vlm=models.vlm, donor=models.donor)["costs"]["disk"]
    for key, file in (("model", "model.safetensors"), ("gates", "frism/gates.safetensors")):
        content = (merged[0] / file).read_bytes()
        assert disk[key] == len(content) - 8 - int.from_bytes(content[:8], "little")


def test_a_misfit_is_a_finding(models, tmp_path):
    done = frism("inspect", "--vlm", models.vlm, "--donor", tiny.build_llm(tmp_path / "heads", head_dim=16), "--json")
    result = json.loads(done.stdout)
    assert done.exit_code == 0 and result["fits"] is False and "against" in result["problem"]


def test_token_clashes_and_the_report(models, tmp_path):
    donor = renumbered(models.donor, tmp_path / "<b>donor")
    arguments = ["inspect", "--vlm", models.vlm, "--donor", donor, "--base", models.base, "--layers", "0,2"]
    assert "2 clash (10 is" in frism(*arguments, "--out", tmp_path / "out").stdout
    result = json.loads((tmp_path / "out/frism/record.json").read_text())["result"]
    assert [clash["id"] for clash in result["tokens"]["clashes"]] == [10, 11]
    assert (result["tokens"]["only_in_vlm"], result["tokens"]["only_in_donor"]) == (40, 0)
    assert {row["layer"] for row in result["matrices"] if "overlap" in row} == {0, 2}
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<img") == 5 and "&lt;b&gt;donor" in page and "<b>" not in page
