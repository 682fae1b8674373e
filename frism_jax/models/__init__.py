"""The decoder, the ViT, the families built on them, and generation."""
