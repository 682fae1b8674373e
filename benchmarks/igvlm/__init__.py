"""The experiments on iGVLM: `small_tower` trains a model here, and `smolvlm` and `real_tower` use the real one."""
