"""The steps of the plain merges, as pure functions on one matrix or on a chunk of one.

`sparsify` has the steps that drop entries of a delta, and `combine` those that join several deltas. `window` lets both
work on chunks. `frism_jax.algebra` offers the same steps on parameter trees.
"""
