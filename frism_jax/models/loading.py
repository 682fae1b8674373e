"""From a checkpoint to a `Model`."""

import dataclasses
import functools

import jax
from jax.sharding import Mesh

from conversion.errors import InputError, first_line
from conversion.names import NameTable, Tree, as_stored
from conversion.reader import Checkpoint
from conversion.source import Source
from frism_jax.models.families import FAMILIES
from frism_jax.models.family import Family, LanguageModel, ModelConfig
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import make_mesh
from frism_jax.parallel.sharding import shardings


def identify(source: Source) -> tuple[Family, ModelConfig]:
    """The family and config of a model that we can run, without its weights."""
    kind = str(source.config.get("model_type"))
    if kind not in FAMILIES:
        experts = " (a mixture of experts)" if "moe" in kind or kind == "mixtral" else ""
        raise InputError(
            f"{source.name} is of the family '{kind}'{experts}, which frism-jax cannot run. "
            f"It runs: {', '.join(FAMILIES)}. A merge that needs no data, such as ties, may still apply."
        )
    import transformers

    family = FAMILIES[kind]
    try:
        parsed = (
            source if family.remote else transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        )
        return family, family.config(parsed)
    except InputError as error:
        raise InputError(f"Cannot run {source.name}: {error}.") from error
    except KeyError as error:
        raise InputError(f"The config.json of {source.name} lacks a key, or has an unknown value: {error}.") from error
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise InputError(f"The config.json of {source.name} is invalid: {first_line(error)}") from error


@functools.cache
def shapes_of(module: LanguageModel) -> Tree:
    """The tree of the parameters' shapes. Nothing is allocated."""
    return jax.eval_shape(lambda: module.init(jax.random.key(0), method="touch_all"))["params"]


def name_table(family: Family, module: LanguageModel, checkpoint: Checkpoint) -> NameTable:
    return NameTable(as_stored(family.rules, family.older, checkpoint.specs), shapes_of(module), family.unused)


def plan_model(checkpoint: Checkpoint, mesh: Mesh | None = None) -> Model:
    """A model whose parameters are only shapes. Every name and shape is checked against the headers."""
    family, config = identify(checkpoint.source)
    rules = as_stored(family.rules, family.older, checkpoint.specs)
    if any(rule.path == "decoder/head/kernel" and rule.name in checkpoint.specs for rule in rules):
        # A stored head is used whatever the config says; if it is a copy of the embedding, that is the same.
        config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied=False))
    module = family.module(config)
    table = name_table(family, module, checkpoint)
    table.check(checkpoint, checkpoint.source.name)
    return Model(shapes_of(module), module, family, checkpoint, table, mesh or make_mesh())


def load_model(checkpoint: Checkpoint, mesh: Mesh | None = None) -> Model:
    """Checks the checkpoint, then reads its weights as float32."""
    plan = plan_model(checkpoint, mesh)
    return plan.replace(params=plan.table.to_tree(checkpoint, shardings(plan.params, plan.mesh)))
