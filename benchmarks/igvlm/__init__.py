"""Two experiments on iGVLM: `small_tower` trains every part here, and `smolvlm` starts from the real model."""
