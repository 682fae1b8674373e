"""The `frism` command. Jobs are imported inside the commands, so that `--help` does not load JAX."""

import gc
import io
import sys

import typer

from frism_jax.cli import checkpoints, measuring, merging, planning, training

app = typer.Typer(
    help="Make a vision-language model reason better by merging a reasoning LLM into it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(merging.merge)
app.command()(merging.fuse)
app.command("eval")(measuring.evaluate)
app.command()(measuring.diagnose)
app.command()(measuring.search)
app.command()(training.train)
app.command()(training.look)
app.command()(planning.plan)
app.command()(planning.inspect)
app.command()(checkpoints.convert)
app.command()(checkpoints.verify)
app.command()(checkpoints.generate)
app.command()(merging.demo)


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
