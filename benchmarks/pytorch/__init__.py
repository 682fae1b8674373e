"""Each job beside the PyTorch that a user would write for it. `python -m benchmarks.pytorch WORK`."""
