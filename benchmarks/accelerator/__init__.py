"""A whole merge, and decoding, at a real model's size. Run it with `python -m benchmarks.accelerator WORK`."""
