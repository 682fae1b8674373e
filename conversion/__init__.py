"""Reads and writes checkpoints. Nothing here runs a model or knows how to merge one.

Reading starts at `source.locate`, which finds a model, and `checkpoint.Checkpoint`, which opens its weights. Every
format implements the protocol `tensors.TensorStore`. Writing starts at `output.Output`, a folder that appears whole
or not at all, and `writer.write_weights`, which streams tensors into it.
"""
