"""Delta algebra: pure functions on one matrix or a chunk of it, and in `trees` the same on parameter trees."""
