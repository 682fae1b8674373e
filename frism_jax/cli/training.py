"""The commands that train models and show what they learned: `train` and `look`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frism_jax.cli.display import model_locations, show_result
from frism_jax.cli.options import AsJson, CacheDir, Distributed, MeshShape, Model, Out, Overwrite, Settings, recipe_keys
from frism_jax.cli.running import running


def train(
    recipe: Annotated[str | None, Argument(help="A YAML file, or a name such as igvlm-smolvlm.")] = None,
    vlm: Annotated[str | None, Option(help="The model to start from: a Hub id or a folder.")] = None,
    data: Annotated[str | None, Option(help="LLaVA conversations, questions with answers, or episodes.")] = None,
    adapter: Annotated[str | None, Option(help="Start from this model's iGVLM adapter.", metavar="DIR")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    profile: Annotated[
        bool, Option("--profile", help="Record a profile of a few steps, for XProf or Perfetto.")
    ] = False,
    out: Out = "trained",
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Train iGVLM's question-guided vision, train on few-shot episodes, or fine-tune a model."""
    with running(cache_dir, distributed):
        keys = recipe_keys(
            settings, allowed=["images"], vlm=vlm, data=data, adapter=adapter, mesh=mesh, profile=profile or None
        )
        from frism_jax.jobs.train import train
        from frism_jax.report.training import training_summary

        result = train(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*training_summary(result), *model_locations(result)]
    show_result(result, lines, as_json)


def look(
    model: Model,
    image: Annotated[Path, Option(help="The image.")],
    prompt: Annotated[list[str], Option(help="A question. Give two or more.")],
    out: Out = "looked",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Draw where each question changes an iGVLM model's features of an image."""
    with running(None):
        from frism_jax.jobs.look import look
        from frism_jax.methods.igvlm.report import look_summary

        result = look(model, image, prompt, out=out, overwrite=overwrite)
    show_result(result, [*look_summary(result), f"Report: {result['report']}"], as_json)
