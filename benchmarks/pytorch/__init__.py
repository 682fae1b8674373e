"""Our jobs beside the PyTorch that a user would write for them. Run it with `python -m benchmarks.pytorch WORK`."""
