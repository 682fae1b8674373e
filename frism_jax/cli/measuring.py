"""The commands that score models: `eval` and `search`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from frism_jax.cli.options import AsJson, CacheDir, Distributed, MeshShape, Model, Out, Overwrite, Settings, recipe_keys
from frism_jax.cli.running import running


def evaluate(
    model: Model,
    data: Annotated[str | None, Option(help="Questions with answers: a file or a Hub data set.")] = None,
    benchmark: Annotated[
        list[str] | None, Option(help="A recipe, or a name such as mathvista, reasoning or perception. May repeat.")
    ] = None,
    against: Annotated[str | None, Option(help="A model to compare with, question by question.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest reply. Default: the model's, or 256.")] = None,
    limit: Annotated[int | None, Option(help="Ask only so many questions of each benchmark, drawn at random.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    out: Annotated[str | None, Option(help="A folder for the report and every prediction.", metavar="DIR")] = None,
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on benchmarks, with intervals."""
    with running(cache_dir, distributed):
        keys = recipe_keys(
            settings, ["images"], data=data, max_new_tokens=max_new_tokens, limit=limit, system=system, mesh=mesh
        )
        from frism_jax.jobs.eval import eval
        from frism_jax.report.evaluation import evaluation_summary

        places: dict[str, Any] = {"out": out, "overwrite": overwrite, "cache_dir": cache_dir}
        result = eval(model, benchmark=benchmark or (), against=against, **places | keys)
    last = f"Report: {result['report']}" if out else "Pass --out DIR for a report and every prediction."
    print(json.dumps(result) if as_json else "\n".join([*evaluation_summary(result), last]))


def search(
    recipe: Annotated[str, Argument(help="A YAML file with merge keys, a space and benchmarks.")],
    out: Out = "searched",
    mesh: MeshShape = None,
    distributed: Distributed = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Choose a merge's settings on a validation split, score it once on a test split, and write it."""
    with running(cache_dir, distributed):
        keys = recipe_keys(settings, mesh=mesh)
        from frism_jax.jobs.search import search
        from frism_jax.report.search import search_summary

        result = search(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*search_summary(result), f"Output: {result['out']}", f"Report: {result['report']}"]
    print(json.dumps(result) if as_json else "\n".join(lines))
