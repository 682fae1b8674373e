"""Our side of the jobs that are not commands of `frism`. Each prints JSON.

JAX is imported inside `running`, which sets up the process as it does for a command.
"""

import json
from typing import Any

import numpy as np
import typer

from benchmarks.pytorch import shared
from frism_jax.cli.running import running

app = typer.Typer()


@app.command()
def decompose(width: int) -> None:
    """Times the decomposition of a block's matrices, by the route that a merge takes."""
    with running(None):
        import jax

        from frism_jax.merging.spectra import decompose_compiled

        def singular_values(delta: shared.Matrix) -> Any:
            basis = jax.block_until_ready(decompose_compiled(delta, rank=None))
            return basis.s

        result = shared.time_decomposition(width, singular_values)
    print(json.dumps(result))


@app.command()
def decode(vlm: str, rows: int, dtype: str) -> None:
    """Times a step of greedy decoding, for a batch of ROWS random prompts."""
    with running(None):
        import frism_jax
        from frism_jax.inference.generation import generate_tokens
        from frism_jax.processing.batching import Prompt

        model = frism_jax.load(vlm, dtype=dtype)
        token_ids = shared.random_prompts(rows, model.config.decoder.vocab_size)
        prompts = [Prompt(row, is_image=np.zeros(len(row), bool)) for row in token_ids]

        def generate(on_step: shared.OnStep) -> None:
            def on_token(row: int, answer: list[int]) -> None:
                if row == 0:
                    on_step()

            # A `Sampler` takes text, and would end a reply at a stop token.
            list(generate_tokens(model, prompts, shared.DECODE_NEW_TOKENS, (), label=None, on_token=on_token))

        result = shared.time_decoding(generate)
    print(json.dumps(result))


if __name__ == "__main__":
    app()
