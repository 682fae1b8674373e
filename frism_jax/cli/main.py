"""The `frism` command. Jobs are imported inside the commands, so that `--help` does not load JAX."""

import gc
import io
import json
import os
import sys
from typing import Annotated, get_args

import typer
from typer import Argument, Option

from conversion import hosts
from conversion.errors import InputError
from frism_jax.cli import fusing, measuring, training
from frism_jax.cli.options import (
    AsJson,
    CacheDir,
    Distributed,
    Images,
    MeshShape,
    Model,
    Out,
    Overwrite,
    Settings,
    VlmBase,
    recipe_keys,
)
from frism_jax.cli.process import compute_in_place
from frism_jax.cli.running import running
from frism_jax.recipes.keys import MethodName

app = typer.Typer(
    help="Make a vision-language model reason better by merging a reasoning LLM into it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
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
        )
        compute_in_place()
        from frism_jax.jobs.merge import merge
        from frism_jax.report.merge import merge_summary

        result = merge(recipe, out=out, overwrite=overwrite, cache_dir=cache_dir, **keys)
    lines = [*merge_summary(result), f"Output: {result['out']}", f"Report: {result['report']}"]
    print(json.dumps(result) if as_json else "\n".join(lines))


app.command()(fusing.fuse)
app.command("eval")(measuring.evaluate)
app.command()(measuring.diagnose)
app.command()(measuring.search)
app.command()(training.train)
app.command()(training.look)


@app.command()
def plan(
    recipe: Annotated[str, Argument(help="A YAML file, or a name such as qwen2.5-vl-32b.")],
    topology: Annotated[str, Option(help="Such as v5p:2x2x2, v6e:4x4, h100:8 or 80gb.")],
    data: Annotated[str | None, Option(help="Take the sequence length from this calibration data.")] = None,
    mesh: MeshShape = None,
    estimate: Annotated[bool, Option("--estimate", help="Do not compile, even if the TPU library is there.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Tell whether a FRISM merge or a training fits a TPU slice or some GPUs, without having them."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # Planning takes no accelerator away from a job, and looks for none.
    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # Programs for absent devices cannot be loaded.
    with running(None):
        keys = recipe_keys(settings, ["images"], data=data, mesh=mesh)
        from frism_jax.jobs.plan import plan
        from frism_jax.report.plan import plan_summary

        result = plan(recipe, topology=topology, estimate=estimate, **keys)
    print(json.dumps(result) if as_json else "\n".join(plan_summary(result)))


@app.command()
def inspect(
    vlm: Annotated[str, Option(help="The vision-language model: a Hub id or a folder.")],
    donor: Annotated[str, Option(help="The reasoning LLM, or a LoRA adapter.")],
    base: Annotated[list[str] | None, Option(help="A model that may be the donor's base. May repeat.")] = None,
    vlm_base: VlmBase = None,
    layers: Annotated[str | None, Option(help="The layers whose spectra to take, such as 0-3,20.")] = None,
    out: Annotated[str | None, Option(help="A folder for a report with plots.", metavar="DIR")] = None,
    overwrite: Overwrite = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Tell whether models fit together, which base is the donor's, and what a merge would need."""
    with running(cache_dir):
        keys = recipe_keys(settings, vlm=vlm, donor=donor, base=base, vlm_base=vlm_base, layers=layers)
        from frism_jax.jobs.inspect import inspect
        from frism_jax.report.inspection import inspection_summary

        result = inspect(out=out, overwrite=overwrite, **keys)
    last = f"Report: {result['report']}" if out else "Pass --out DIR for a report with plots by layer."
    print(json.dumps(result) if as_json else "\n".join([*inspection_summary(result), last]))


@app.command()
def convert(
    source: Model,
    out: Annotated[str, Argument(help="The folder to write.")],
    to: Annotated[str, Option(help="orbax or hf.")],
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Convert a model from Hugging Face's format to Orbax, or back."""
    with running(None):
        from frism_jax.jobs.convert import convert

        result = convert(source, out, to=to, overwrite=overwrite)
    print(json.dumps(result) if as_json else f"Wrote {result['tensors']} tensors to {result['out']}.")


@app.command()
def verify(
    model: Model,
    prompt: Annotated[str | None, Option(help="The question. Default: a built-in one.")] = None,
    image: Images = None,
    blockwise: Annotated[bool | None, Option("--blockwise/--whole", help="Default: by the model's size.")] = None,
    files_only: Annotated[bool, Option("--files-only", help="Run no model.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Check a folder against its record and, with torch, our logits against transformers'. Exits with 1 on a fault."""
    with running(None):
        keys = recipe_keys(settings, blockwise=blockwise, files_only=files_only or None)
        keys |= {"prompt": prompt} if prompt else {}
        from frism_jax.jobs.verify import verify
        from frism_jax.report.verification import verification_summary

        result = verify(model, image or (), **keys)
    print(json.dumps(result) if as_json else "\n".join(verification_summary(result)))
    raise typer.Exit(1 if False in (result["intact"], result["agrees"]) else 0)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The question.")] = "",
    image: Images = None,
    data: Annotated[str | None, Option(help="Answer every row of this file, folder or data set instead.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest answer. Default: the model's, or 256.")] = None,
    sample: Annotated[bool, Option("--sample", help="Sample, as the model's generation config says.")] = False,
    temperature: Annotated[float | None, Option(help="Sample at this temperature.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the sampling. Default: 0.")] = None,
    mesh: MeshShape = None,
    distributed: Distributed = False,
    settings: Settings = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt, greedily by default. The answer is printed as it comes."""
    began = False

    def show(text: str) -> None:
        nonlocal began
        print(text := text if began else text.lstrip(), end="", file=stdout, flush=True)
        began = began or bool(text)

    with running(cache_dir, distributed) as stdout:
        flags = {"max_new_tokens": max_new_tokens, "sample": sample or None, "temperature": temperature, "seed": seed}
        keys = recipe_keys(settings, (), system=system, mesh=mesh, **flags)
        if "data" in keys:
            raise InputError("'data' is not a recipe key of generate. Pass --data.")
        from frism_jax.jobs.generate import generate

        stream = None if as_json or not hosts.is_leader() else show
        result = generate(model, prompt, image or (), data=data, on_text=stream, cache_dir=cache_dir, **keys)
    if as_json:
        print(json.dumps(result))
    elif not data:
        print()
        if not result["stopped"]:
            print("The answer was cut short. Raise --max-new-tokens.", file=sys.stderr)


@app.command()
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
    print("\n".join([*demo_summary(result), f"Report: {result['report']}"]))


def main() -> None:
    # Importing JAX makes a great many objects that live on. Searching them for cycles, often and again at exit,
    # took a tenth of a small merge's time.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An answer may have characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="frism")
    finally:
        gc.freeze()
