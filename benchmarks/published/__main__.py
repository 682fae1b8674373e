"""Scores FRISM as published and IP-Merging on the demo's VLM and its donor of expressions.

    python -m benchmarks.published WORK planted --seeds 0

The test split has the demo's 300 problems in images and 300 perception questions. Settings are chosen on 100 validation
problems. "Equal KL" means that each merge is fitted to a budget of 0.05 on the same held-out calibration examples.

ip_merging  The primary comparison is IP-Merging's perception at its defaults against the VLM's. It is kept if it falls
            by at most 2 points. The same is measured as published. Skill is measured at the best of four further
            scales, two of each.
planted     The donor's delta gets a further direction in each v_proj, three times as large as its largest. In even
            layers it blinds the VLM, and in odd layers it is random. The primary comparison is FRISM against task
            arithmetic at equal KL, by a paired test on the problems. The random directions' gates are the control for
            those of the blinding ones.
plain       The same comparison on the unchanged donor, and FRISM against its gates shuffled within each matrix.
            FRISM's `scale` is the best of the --ceilings on validation, and we try 0.3 and 1.

All that is finished is cached, so a run that was interrupted resumes, and so does one with more seeds or measures.
"""

import argparse
import contextlib
from pathlib import Path

from frism_jax.cli.running import running


def main() -> None:
    """Runs the experiments in the order given, with the settings and the progress bars of the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="A folder for the trainings' state.")
    parser.add_argument("experiments", nargs="+", choices=["ip_merging", "planted", "plain"])
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    measures = ["problems", "perception", "drift"]
    parser.add_argument("--measures", nargs="*", choices=measures, default=measures)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ceilings", nargs="+", type=float, default=[1.0], help="FRISM's `scale`s to choose from.")
    arguments = parser.parse_args()

    with running(cache_dir=None) as stdout, contextlib.redirect_stdout(stdout):
        # JAX and transformers read the settings of `running` when they are imported.
        from benchmarks.published import experiments
        from benchmarks.published.scoring import Table
        from benchmarks.published.study import Study

        study = Study(arguments.work)
        for name in arguments.experiments:
            table = Table(study, arguments.split, arguments.measures)
            getattr(experiments, name)(study, table, arguments)


if __name__ == "__main__":
    main()
