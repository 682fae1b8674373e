"""Tensor alignment, deltas, spectra and export."""
