"""The command `fuse`."""

import json
from typing import Annotated

from typer import Argument, Option

from frism_jax.cli.options import AsJson, CacheDir, Distributed, MeshShape, Out, Overwrite, Settings, recipe_keys
from frism_jax.cli.running import running


def fuse(
    recipe: Annotated[str | None, Argument(help="A YAML file, or a name such as visionfuse-llava-7b.")] = None,
    member: Annotated[list[str] | None, Option(help="A VLM. Repeat it. The first gives the template.")] = None,
    base: Annotated[str | None, Option(help="The language model that all members were made from.")] = None,
    method: Annotated[str | None, Option(help="How the language models merge. Default: task_arithmetic.")] = None,
    scale: Annotated[float | None, Option(help="The factor on the members' deltas. Default: equal shares.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most visual tokens to keep of an image.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    out: Out = "fused",
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Fuse VLMs that share a base into one language model that reads all their vision towers."""
    with running(cache_dir, distributed):
        flags = {"member": member, "base": base, "method": method, "scale": scale, "max_tokens": max_tokens}
        keys = recipe_keys(settings, (), mesh=mesh, **flags)
        from frism_jax.jobs.fuse import fuse
        from frism_jax.report.fusion import fusion_summary

        result = fuse(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*fusion_summary(result), f"Output: {result['out']}", f"Report: {result['report']}"]
    print(json.dumps(result) if as_json else "\n".join(lines))
