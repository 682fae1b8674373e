"""The commands that score models: `eval`, `diagnose` and `search`."""

from typing import Annotated, Any

from typer import Argument, Option

from frism_jax.cli.display import model_locations, show_result
from frism_jax.cli.options import (
    AsJson,
    CacheDir,
    Distributed,
    Force,
    MeshShape,
    Model,
    Out,
    Overwrite,
    Settings,
    recipe_keys,
)
from frism_jax.cli.running import running


def evaluate(
    model: Annotated[str | None, Argument(help="A Hub id or a folder. Leave it out with --predictions.")] = None,
    predictions: Annotated[
        str | None,
        Option(help="Saved replies to score, with no model: JSON Lines or VLMEvalKit's table.", metavar="FILE"),
    ] = None,
    data: Annotated[str | None, Option(help="Questions with answers: a file or a Hub data set.")] = None,
    benchmark: Annotated[
        list[str] | None,
        Option(help="A recipe, or a name such as mathvista, reasoning or perception. Can be repeated."),
    ] = None,
    against: Annotated[str | None, Option(help="A model to compare with, or with --predictions other replies.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The most tokens in a reply. Default: the model's, or 2048.")
    ] = None,
    limit: Annotated[int | None, Option(help="Ask only this many random questions of each benchmark.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    out: Annotated[str | None, Option(help="A folder for the report and every prediction.", metavar="DIR")] = None,
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or its saved replies, on benchmarks, with confidence intervals."""
    with running(cache_dir, distributed):
        keys = recipe_keys(
            settings,
            allowed=["images"],
            data=data,
            max_new_tokens=max_new_tokens,
            limit=limit,
            system=system,
            mesh=mesh,
        )
        from frism_jax.jobs.eval import eval
        from frism_jax.report.evaluation import evaluation_summary

        output_options: dict[str, Any] = {"out": out, "overwrite": overwrite, "cache_dir": cache_dir}
        result = eval(
            model, predictions=predictions, benchmark=benchmark or (), against=against, **(output_options | keys)
        )
    last_line = f"Report: {result['report']}" if out else "Pass --out DIR for a report and every prediction."
    show_result(result, [*evaluation_summary(result), last_line], as_json)


def diagnose(
    model: Model,
    data: Annotated[str | None, Option(help="Episodes: a file, a folder of class folders, or bongard:test.")] = None,
    against: Annotated[str | None, Option(help="A model to compare with, on the same episodes.")] = None,
    episodes: Annotated[int | None, Option(help="The number of episodes. Default: all in a file, or 500.")] = None,
    shots: Annotated[int | None, Option(help="Example images per class. Default: all in a file, or 6.")] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="The most tokens in a reply. Default: 16, 512 with step_by_step, or 2048 for a thinking model."),
    ] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    out: Annotated[str | None, Option(help="A folder for the report and every outcome.", metavar="DIR")] = None,
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Tell whether a model fails to see or fails to reason, by the Linear Separability Ceiling."""
    with running(cache_dir, distributed):
        flags = {"data": data, "episodes": episodes, "shots": shots, "max_new_tokens": max_new_tokens, "mesh": mesh}
        keys = recipe_keys(settings, allowed=["images"], **flags)
        from frism_jax.jobs.diagnose import diagnose
        from frism_jax.methods.lsc.report import diagnosis_summary

        result = diagnose(model, against=against, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    last_line = f"Report: {result['report']}" if out else "Pass --out DIR for the plots and every outcome."
    show_result(result, [*diagnosis_summary(result), last_line], as_json)


def search(
    recipe: Annotated[str, Argument(help="A YAML file with merge keys, a search space and benchmarks.")],
    force: Force = False,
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
        keys = recipe_keys(settings, mesh=mesh, force=force or None)
        from frism_jax.jobs.search import search
        from frism_jax.report.search import search_summary

        result = search(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*search_summary(result), *model_locations(result)]
    show_result(result, lines, as_json)
