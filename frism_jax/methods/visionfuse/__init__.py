"""VisionFuse (arXiv 2412.01289) lets one language model read the image tokens of several VLMs."""
