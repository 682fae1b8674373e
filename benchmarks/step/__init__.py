"""The time of one FRISM training step, beside PyTorch. Run it with `python -m benchmarks.step`."""
