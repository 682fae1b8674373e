"""Turns text and images into padded batches on the host. Nothing here needs a model's weights."""
