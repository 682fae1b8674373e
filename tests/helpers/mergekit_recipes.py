"""Builds mergekit recipes with slices and stages, and reads what their merges wrote."""

import json
from pathlib import Path

from tests.helpers import stacks

RECIPES = stacks.FORMS | stacks.EXAMPLES


def passthrough(*slices, **keys):
    sources = [[{"model": str(model), "layer_range": list(ends)}] for model, *ends in slices]
    return {"merge_method": "passthrough", "slices": [{"sources": entries} for entries in sources]} | keys


def weight_bytes(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def together(*sources, **keys):
    entries = [{"model": model, "layer_range": list(ends)} for model, *ends in sources]
    return {"merge_method": "linear", "parameters": {"weight": 1}, "slices": [{"sources": entries}]} | keys


MEAN = {"merge_method": "linear", "models": [{"model": "a"}, {"model": "b"}], "parameters": {"weight": 1}}


OF_MEAN = passthrough(("mean", 0, 4), ("c", 3, 4))
