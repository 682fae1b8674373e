"""The training loop, with its batches, losses and run state, and the interface that a training method implements."""
