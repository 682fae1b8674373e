"""Trains the recipe `igvlm-smolvlm` on the real SmolVLM, and scores it beside its controls and the paper's ablations.

The design was fixed before the test split was scored: the recipe as shipped, on tiles of 256 pixels, and the 180 test
scenes. The primary comparison is of iGVLM with the adapter that gets no question. With all 16 tokens of a tile there
is no bottleneck, so a tie is expected. `one_token` makes one.
"""

import typer

from benchmarks.igvlm.arms import Experiment, run_arms
from benchmarks.igvlm.options import DEFAULT_ARMS, Arms, Keys, Seeds, Split, Work, parse_arms, parse_keys
from frism_jax.recipes import Benchmark


def main(
    work: Work, arms: Arms = DEFAULT_ARMS, split: Split = "test", side: int = 256, seeds: Seeds = 1, key: Keys = None
) -> None:
    """Trains each arm, and scores it on generated scenes. A rerun resumes."""
    benchmark = Benchmark(f"quadrants:{split}", name="quadrants", hide_choices=True, max_new_tokens=12)
    experiment = Experiment("igvlm-smolvlm", parse_keys(key), side, benchmark)
    run_arms(experiment, parse_arms(arms), seeds, work)


if __name__ == "__main__":
    typer.run(main)
