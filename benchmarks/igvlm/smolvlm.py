"""Trains the recipe `igvlm-smolvlm` on the real SmolVLM, and scores it beside its controls and the paper's ablations.

The design was fixed before the test split was scored: the recipe as shipped, on tiles of 256 pixels, and the 180 test
scenes. The primary comparison is of iGVLM with the adapter that gets no question. With all 16 tokens of a tile there
is no bottleneck, so a tie is expected. `one_token` makes one.
"""

from pathlib import Path

import typer

from benchmarks.igvlm.arms import DEFAULT_ARMS, Experiment, run_arms
from frism_jax.recipes import Benchmark, parse_setting


def main(
    work: Path,
    arms: str = DEFAULT_ARMS,
    split: str = "test",
    side: int = 256,
    seeds: int = 1,
    key: list[str] | None = None,
) -> None:
    """Trains each arm, and scores it on generated scenes. The first of ARMS is tested against the others.

    Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in a separate WORK. A
    rerun resumes.
    """
    keys = dict(parse_setting(setting) for setting in key or [])
    benchmark = Benchmark(f"quadrants:{split}", name="quadrants", hide_choices=True, max_new_tokens=12)
    run_arms(Experiment("igvlm-smolvlm", keys, side, benchmark), arms.split(","), seeds, work)


if __name__ == "__main__":
    typer.run(main)
