"""The paper's remedies on the real SmolVLM, each diagnosed on episodes with held-out concepts. It resumes."""

from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.smolvlm import at_lower_resolution, print_table, trained
from frism_jax.cli.running import running
from frism_jax.methods.lsc.verdicts import MEASURES
from frism_jax.recipes import parse_setting, read_recipe
from frism_jax.report.evaluation import points
from frism_jax.report.page import with_interval

RECIPE = "lsc-smolvlm-drills"
ARMS: dict[str, dict[str, Any]] = {
    "postfix": {"llm_tuning": "frozen", "postfix": 16, "contrastive": 0, "as_adapter": False, "learning_rate": 1e-2},
    "copies": {"stages": read_recipe(RECIPE)["stages"][:1]},
    "lora": {"contrastive": 0},
    "combined": {},
}
_SHARED = ("shots", "layout", "query_first", "split_images", "compute_dtype")
"""The keys that hold for the diagnosis as they do for the training."""


def main(
    work: Path,
    arms: str = ",".join(ARMS),
    split: str = "test",
    episodes: int = 200,
    side: int = 512,
    key: list[str] | None = None,
) -> None:
    """Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in its own WORK."""
    keys, cache = dict(map(parse_setting, key or ())), work.parent / "cache"
    asked = {name: value for name, value in (read_recipe(RECIPE) | keys).items() if name in _SHARED}
    asked |= {"data": f"bongard:{split}", "episodes": episodes, "cache_dir": cache}
    with running(str(cache)):
        plain = at_lower_resolution(side, work.parent)
        found = {"untouched": frism_jax.diagnose(plain, **asked)}
        for name in filter(None, arms.split(",")):
            model = trained(RECIPE, work / name, cache_dir=cache, vlm=plain, **keys | ARMS[name])
            found[name] = frism_jax.diagnose(
                model, against=plain, out=work / f"{name}-{split}", overwrite=True, **asked
            )
    rows = [
        [
            name,
            *(with_interval(own["intervals"][measure], ".1f", 100) for measure in MEASURES),
            points(own["difference"]["generative"]) if "difference" in own else "",
            points(own["against_ceiling"]["generative"]),
            "{positive}, {negative}, {none}".format(**own["answers"]),
            own["verdict"],
        ]
        for name, own in found.items()
    ]
    changes = ["Generative less the untouched's", "Less the ceiling"]  # No arm changes the ceiling.
    print_table(["Model", *MEASURES, *changes, "cat_2, cat_1, neither", "Verdict"], rows)


if __name__ == "__main__":
    typer.run(main)
