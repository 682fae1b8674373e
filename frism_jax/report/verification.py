"""The text that `frism verify` prints."""

from collections.abc import Mapping
from typing import Any


def verification_summary(result: Mapping[str, Any]) -> list[str]:
    """Returns the lines that describe the result of `frism_jax.verify`."""
    lines = [*result["faults"], _files_verdict(result)]
    if "not_compared" in result:
        lines.append(f"It was not compared with transformers. {result['not_compared']}")
    if result["agrees"] is not None:
        lines += _comparison_lines(result)
    return lines


def _files_verdict(result: Mapping[str, Any]) -> str:
    if result["intact"] is None:
        return "There is no record with checksums, so the files were not checked."
    if result["intact"]:
        return f"All {result['files']} files are as they were written."
    return f"{result['model']} DIFFERS from its record."


def _comparison_lines(result: Mapping[str, Any]) -> list[str]:
    """Returns a line for each compared activation, one on the logits, and the verdict."""
    lines = []
    for name, error in result["relative_errors"].items():
        error_text = "not finite" if error is None else f"{error:.1e}"
        lines.append(f"{name}: relative error {error_text}")
    lines.append(
        f"On {result['tokens']} tokens, logits differ by at most {result['logit_error']:.1e}, "
        f"and the best token is the same at {result['same_best_token']:.1%} of them."
    )
    return [*lines, _comparison_verdict(result)]


def _comparison_verdict(result: Mapping[str, Any]) -> str:
    tolerance = result["tolerance"]
    if result["agrees"]:
        return f"{result['model']} agrees with transformers, within {tolerance:g}."
    errors = result["relative_errors"]
    first_failure = next(name for name, error in errors.items() if error is None or error > tolerance)
    verdict = f"{result['model']} DISAGREES with transformers by over {tolerance:g}, first at: {first_failure}."
    if not result["blockwise"]:
        verdict += " Pass --blockwise to find where that begins."
    return verdict
