"""A whole merge and decoding at a real model's size, on random weights."""
