"""The experiments on iGVLM: `small_tower` trains a model here, and `smolvlm` and `one_token` use the real one."""
