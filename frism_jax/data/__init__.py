"""Examples, their readers and generators, and batching."""
