"""From a checkpoint to a `Model`."""

import dataclasses

import jax
from jax.sharding import Mesh

from conversion.errors import InputError, first_line
from conversion.names import NameTable
from conversion.reader import Checkpoint
from conversion.source import Source
from frism_jax.models import llama, smolvlm
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import make_mesh
from frism_jax.parallel.sharding import shardings

FAMILIES = {"idefics3": smolvlm.FAMILY, "llama": llama.FAMILY}
"""By the `model_type` of config.json."""


def identify(source: Source) -> tuple[Family, ModelConfig]:
    """The family and config of a model that we can run, from config.json alone."""
    kind = str(source.config.get("model_type"))
    if kind not in FAMILIES:
        raise InputError(
            f"{source.name} is of the family '{kind}', which frism-jax cannot run. "
            f"It runs: {', '.join(FAMILIES)}. A merge that needs no data, such as ties, may still apply."
        )
    import transformers

    try:
        parsed = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise InputError(f"The config.json of {source.name} is invalid: {first_line(error)}") from error
    try:
        return FAMILIES[kind], FAMILIES[kind].config(parsed)
    except InputError as error:
        raise InputError(f"Cannot run {source.name}: {error}.") from error


def load_model(checkpoint: Checkpoint, mesh: Mesh | None = None) -> Model:
    """Checks every name and shape from the headers, then reads the weights as float32."""
    family, config = identify(checkpoint.source)
    if any(rule.path == "decoder/head/kernel" and rule.name in checkpoint.specs for rule in family.rules):
        # A stored head is used whatever the config says; if it is a copy of the embedding, that is the same.
        config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied=False))
    module = family.module(config)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), method="touch_all"))["params"]
    table = NameTable(family.rules, shapes)
    table.check(checkpoint, checkpoint.source.name)
    mesh = mesh or make_mesh()
    return Model(table.to_tree(checkpoint, shardings(shapes, mesh)), module, family, checkpoint, table, mesh)
