"""The commands, as functions: a recipe in, a folder out."""
