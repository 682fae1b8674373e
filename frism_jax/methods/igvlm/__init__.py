"""iGVLM adds a second branch to the frozen vision tower, which the question conditions."""
