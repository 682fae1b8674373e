"""Benchmarks of speed and memory, and experiments on real models.

Run each from the repository's root, as in `python -m benchmarks.speed --help`. The pages under docs/ give the commands
and their results, beginning with docs/benchmarks.md.
"""
