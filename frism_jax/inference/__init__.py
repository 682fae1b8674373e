"""Runs a loaded model: it encodes prompts and images, and generates text with continuous batching."""
