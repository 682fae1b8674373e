"""Measurements of a model: drift, free-running behaviour and scores."""
