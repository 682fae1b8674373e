"""The Linear Separability Ceiling (arXiv 2507.07574) tells failures of perception from failures of reasoning."""
