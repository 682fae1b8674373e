"""Our side of the jobs that are no command of `frism`."""

import numpy as np
import typer

from benchmarks.pytorch.shared import NEW_TOKENS, prompt_ids, time_block, time_tokens
from frism_jax.cli.running import running

app = typer.Typer()


@app.command()
def decompose(width: int) -> None:
    with running(None):
        import jax

        from frism_jax.merging.spectra import decompose_compiled

        found = time_block(width, lambda delta: jax.block_until_ready(decompose_compiled(delta, None)).values)
    print(found)


@app.command()
def decode(vlm: str, rows: int, dtype: str) -> None:
    with running(None):
        import frism_jax
        from frism_jax.inference.generation import generate_tokens
        from frism_jax.processing.batching import Prompt

        model = frism_jax.load(vlm, dtype=dtype)
        prompts = [Prompt(row, np.zeros(len(row), bool)) for row in prompt_ids(rows, model.config.decoder.vocab_size)]
        found = time_tokens(
            lambda tick: list(
                generate_tokens(model, prompts, NEW_TOKENS, (), None, on_token=lambda row, _: None if row else tick())
            )
        )
    print(found)


if __name__ == "__main__":
    app()
