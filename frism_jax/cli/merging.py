"""The commands that make one model of several: `merge`, `fuse` and `demo`."""

import json
from typing import Annotated, get_args

from typer import Argument, Option

from frism_jax.cli.display import model_locations, show_result
from frism_jax.cli.options import (
    AsJson,
    CacheDir,
    Distributed,
    Force,
    MeshShape,
    Out,
    Overwrite,
    Settings,
    VlmBase,
    recipe_keys,
)
from frism_jax.cli.process import compute_in_place
from frism_jax.cli.running import running
from frism_jax.recipes.keys import MethodName


def merge(
    recipe: Annotated[
        str | None, Argument(help="A YAML file, ours or mergekit's, or a name such as smolvlm-256m.")
    ] = None,
    vlm: Annotated[str | None, Option(help="The vision-language model: a Hub id or a folder.")] = None,
    donor: Annotated[list[str] | None, Option(help="The reasoning LLM, or a LoRA adapter. May repeat.")] = None,
    base: Annotated[list[str] | None, Option(help="The model that the donor was fine-tuned from. One a donor.")] = None,
    vlm_base: VlmBase = None,
    method: Annotated[str | None, Option(help=f"Default: frism. Or {', '.join(get_args(MethodName)[1:-1])}.")] = None,
    data: Annotated[
        str | None, Option(help="Calibration data: JSON Lines, a folder of images, a Hub data set, or builtin.")
    ] = None,
    scale: Annotated[float | None, Option(help="The factor on the delta; with a budget, its ceiling.")] = None,
    kl_budget: Annotated[float | None, Option(help="The drift from the VLM to accept, in nats a token.")] = None,
    gates: Annotated[str | None, Option(help="Export the gates of this earlier merge again.", metavar="DIR")] = None,
    adapter_rank: Annotated[int | None, Option(help="Write a LoRA adapter of this rank, not a model.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    profile: Annotated[bool, Option("--profile", help="Trace a few training steps, for XProf or Perfetto.")] = False,
    force: Force = False,
    out: Out = "merged",
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Merge a donor into a VLM. Writes a Hugging Face folder and a report."""
    with running(cache_dir, distributed):
        keys = recipe_keys(
            settings,
            vlm=vlm,
            donor=donor,
            base=base,
            vlm_base=vlm_base,
            method=method,
            adapter_rank=adapter_rank,
            data=data,
            scale=scale,
            kl_budget=kl_budget,
            gates=gates,
            mesh=mesh,
            profile=profile or None,
            force=force or None,
        )
        compute_in_place()
        from frism_jax.jobs.merge import merge
        from frism_jax.report.merge import merge_summary

        result = merge(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*merge_summary(result), *model_locations(result)]
    show_result(result, lines, as_json)


def demo(
    out: Out = "demo",
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Teach a small LLM arithmetic, merge it into a small VLM, and compare the methods."""
    import rich.box
    import rich.console
    import rich.table

    with running(cache_dir):
        keys = recipe_keys(settings)
        from frism_jax.jobs.demo import demo
        from frism_jax.report.demo import demo_summary, demo_table

        result = demo(out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    if as_json:
        print(json.dumps(result))
        return
    scores = demo_table(result)
    table = rich.table.Table(*scores.header, box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for row in scores.rows:
        table.add_row(*map(str, row))
    console = rich.console.Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 130
    console.print(table)
    show_result(result, [*demo_summary(result), f"Report: {result['report']}"], as_json=False)


def fuse(
    recipe: Annotated[str | None, Argument(help="A YAML file, or a name such as visionfuse-llava-7b.")] = None,
    member: Annotated[list[str] | None, Option(help="A VLM. Repeat it. The first gives the template.")] = None,
    base: Annotated[str | None, Option(help="The language model that all members were made from.")] = None,
    method: Annotated[str | None, Option(help="How the language models merge. Default: task_arithmetic.")] = None,
    scale: Annotated[float | None, Option(help="The factor on the members' deltas. Default: equal shares.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most visual tokens to keep of an image.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    force: Force = False,
    out: Out = "fused",
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Fuse VLMs that share a base into one language model that reads all their vision towers."""
    with running(cache_dir, distributed):
        flags = {"member": member, "base": base, "method": method, "scale": scale, "max_tokens": max_tokens}
        keys = recipe_keys(settings, (), mesh=mesh, force=force or None, **flags)
        from frism_jax.jobs.fuse import fuse
        from frism_jax.methods.visionfuse.report import fusion_summary

        result = fuse(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*fusion_summary(result), *model_locations(result)]
    show_result(result, lines, as_json)
