"""`python -m frism_jax` is the `frism` command."""

from frism_jax.cli.main import main

main()
