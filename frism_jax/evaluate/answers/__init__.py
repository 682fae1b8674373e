"""Reads the answer out of a model's reply, and scores it."""
