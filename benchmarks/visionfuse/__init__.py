"""An experiment with VisionFuse on the real SmolVLM. Run it with `python -m benchmarks.visionfuse WORK`."""
