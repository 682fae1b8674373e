"""Measurements of a model.

For benchmarks, `runner` generates a model's replies or `replies` reads saved ones, `answers` scores each reply,
`metrics` and `groups` aggregate the scores, and `saving` writes the predictions to files.

For merges, `splits` holds out images, `drift` measures the KL divergence from the VLM, `free_running` checks generated
answers for loops, and `attention` measures the attention on image tokens.
"""
