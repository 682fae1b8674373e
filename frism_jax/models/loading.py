"""From a checkpoint to a `Model`."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh

from conversion import hosts
from conversion.errors import InputError, first_line
from conversion.folding import AdaptedCheckpoint
from conversion.names import NameTable, Tree, rules_for_checkpoint
from conversion.reader import Checkpoint
from conversion.source import Source
from frism_jax import progress
from frism_jax.models.families import FAMILIES
from frism_jax.models.family import Family, LanguageModel, ModelConfig
from frism_jax.models.model import Model
from frism_jax.models.soft_prompt import read_soft_prompt
from frism_jax.nn.fused_attention import Kernel
from frism_jax.nn.matmul import MIXED, stored_dtype
from frism_jax.parallel.device_memory import bytes_per_device, check_devices
from frism_jax.parallel.mesh import AnyMesh, make_mesh, platform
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
def parameter_shapes(module: LanguageModel) -> Tree:
    """The tree of the parameters' shapes. Nothing is allocated."""
    return jax.eval_shape(lambda: module.init(jax.random.key(0), method="touch_all"))["params"]


def name_table(family: Family, module: LanguageModel, checkpoint: Checkpoint) -> NameTable:
    return NameTable(
        rules_for_checkpoint(family.rules, family.older, checkpoint.specs), parameter_shapes(module), family.unused
    )


def loaded_names(model: Model) -> dict[str, str]:
    """For each stored tensor, the name of its parameter in the model that transformers loads."""
    names = {rule.path: rule.name for rule in model.family.rules}
    return {name: names[rule.path].format(layer) for name, (rule, layer) in model.table.slots.items()}


def open_checkpoint(source: Source) -> Checkpoint:
    """With the source's PEFT adapter, if it has one, folded in."""
    base = Checkpoint(source)
    return AdaptedCheckpoint(source.adapter, base) if source.adapter else base


def configure_module(
    family: Family, config: ModelConfig, dtype: str, kernel: Kernel | None
) -> tuple[LanguageModel, Tree]:
    """The module that runs with this attention kernel, and its parameters' shapes in `dtype`."""
    vision = config.vision and dataclasses.replace(config.vision, kernel=kernel, mixed=dtype == MIXED)
    decoder = dataclasses.replace(config.decoder, kernel=kernel, mixed=dtype == MIXED)
    shapes = parameter_shapes(family.module(config))
    module = family.module(dataclasses.replace(config, decoder=decoder, vision=vision))
    return module, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, stored_dtype(dtype)), shapes)


def choose_kernel(config: ModelConfig, mesh: AnyMesh, dtype: str, fused: bool | None) -> Kernel | None:
    """By default attention is fused wherever an accelerator can do that in bfloat16."""
    if fused is False or (fused is None and (dtype != "bfloat16" or platform(mesh) == "cpu")):
        return None
    if platform(mesh) != "gpu":
        return "splash" if platform(mesh) == "tpu" else "interpreted splash"
    sizes = [config.decoder.head_size, *([config.vision.width // config.vision.heads] if config.vision else [])]
    is_recent = not isinstance(mesh, Mesh) or _is_ampere_or_later(mesh.local_devices[0])
    if is_recent and dtype == "bfloat16" and all(size % 8 == 0 and size <= 128 for size in sizes):
        return "cudnn"
    if fused:
        raise InputError(
            "cuDNN's attention needs bfloat16, an NVIDIA GPU from Ampere on, and heads whose size is a multiple of 8 "
            "up to 128. Leave out fused_attention."
        )
    return None


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8


def plan_model(
    checkpoint: Checkpoint,
    mesh: Mesh | None = None,
    dtype: str = "float32",
    fused: bool | None = None,
    with_decoder: bool = True,
) -> Model:
    """A model whose parameters are only shapes. Every name and shape is checked against the headers."""
    family, config = identify(checkpoint.source)
    rules = rules_for_checkpoint(family.rules, family.older, checkpoint.specs)
    if any(rule.path == "decoder/head/kernel" and rule.name in checkpoint.specs for rule in rules):
        # A stored head is used whatever the config says; if it is a copy of the embedding, that is the same.
        config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied=False))
    mesh = mesh or make_mesh()
    module, shapes = configure_module(family, config, dtype, choose_kernel(config, mesh, dtype, fused))
    shapes = {name: part for name, part in shapes.items() if with_decoder or name != "decoder"}
    table = NameTable(rules, shapes, family.unused)
    table.check(checkpoint, checkpoint.source.name)
    return Model(shapes, module, family, checkpoint, table, mesh)


def load_plain_model(
    checkpoint: Checkpoint, mesh: Mesh | None = None, dtype: str = "float32", fused: bool | None = None
) -> Model:
    """Checks the checkpoint, then reads its weights into their shards, as `dtype`."""
    plan = plan_model(checkpoint, mesh, dtype, fused)
    fix = "Use more devices, or compute in bfloat16."
    hosts.run_on_all(lambda: check_devices(plan.mesh, bytes_per_device(plan.params, plan.mesh), checkpoint.name, fix))
    placed, sizes = shardings(plan.params, plan.mesh), plan.mesh.shape
    kernel = placed["decoder"]["layers"]["down_proj"]["kernel"]
    if sizes["fsdp"] * sizes["tensor"] > 1 and kernel.is_fully_replicated:
        progress.warn(f"The weights do not divide over {plan.mesh.size} devices, so each holds them all. Use fewer.")
    soft = read_soft_prompt(checkpoint.source, plan.config.decoder.width)
    return read_weights(plan).replace(soft=soft)


def read_weights(plan: Model) -> Model:
    return plan.replace(params=plan.table.to_tree(plan.checkpoint, shardings(plan.params, plan.mesh)))
