"""Delta algebra: pure functions on one matrix or a chunk of it. `frism_jax.algebra` has them on trees."""
