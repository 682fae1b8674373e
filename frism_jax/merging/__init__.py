"""The machinery that every merge method shares. It works on checkpoints' tensors, and knows no method.

A merge passes through these modules in order:

1. `config_checks`, `alignment` and `selection` pair up the models' tensors and choose those to merge.
2. `lineage` and `weight_checks` check that the models are related, and that there is a delta to add.
3. `streaming` applies a method, given as a `TensorUpdate`, to one tensor at a time. Methods are built from the steps
   in `algebra` and the decompositions in `spectra`.
4. `export` presents the result as a checkpoint, which is measured and written. `low_rank` writes it as an adapter.
"""
