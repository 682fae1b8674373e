"""Which merge wins? `python -m benchmarks.study WORK`."""
