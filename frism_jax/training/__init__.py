"""The training loop, its losses and its cached inputs."""
