"""Checkpoints in and out. Nothing here knows about models or merging."""
