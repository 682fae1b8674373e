# TRANSITIONAL
from frism_jax.planning import estimates as _e

logits, forward, step = _e.logits_bytes, _e.forward_bytes, _e.training_step_bytes
ends, vision = _e.suffix_bytes, _e.vision_bytes
