"""The merges that need no data and no decomposition. They stream each tensor in chunks."""
