"""Finds the layers at which a VLM's last token tells red from blue: python examples/probe_layers.py VLM"""

import sys

import numpy as np
from PIL import Image

import frism_jax

QUESTION = "What colour is this?"


def make_images() -> tuple[list[Image.Image], np.ndarray]:
    """Returns 16 noisy images that are reddish and bluish in turn, and their labels."""
    rng = np.random.default_rng(0)
    labels = np.arange(16) % 2
    tints = np.array([[160, 0, 0], [0, 0, 160]])
    pixels = tints[labels][:, None, None] + rng.integers(96, size=(16, 64, 64, 3))
    return [Image.fromarray(image) for image in pixels.astype(np.uint8)], labels


def probe_accuracy(states: np.ndarray, labels: np.ndarray) -> float:
    """Fits a nearest-centroid probe on the first half of the rows, and returns its accuracy on the second half."""
    half = len(labels) // 2
    centroids = np.stack([states[:half][labels[:half] == label].mean(axis=0) for label in (0, 1)])
    distances = np.linalg.norm(states[half:, None] - centroids, axis=-1)
    return float((distances.argmin(axis=1) == labels[half:]).mean())


model = frism_jax.load(sys.argv[1])
images, labels = make_images()
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
texts = [model.processor.apply_chat_template([turn], add_generation_prompt=True)] * len(images)
inputs = model.processor(
    text=texts, images=[[image] for image in images], do_image_splitting=False, return_tensors="np"
)

hidden_states = model.forward(**inputs, capture=["hidden_states"]).hidden_states  # [layers + 1, batch, length, width]
for layer, states in enumerate(np.asarray(hidden_states[:, :, -1])):  # Layer 0 is the embedding, which sees no image.
    print(f"layer {layer}: accuracy {probe_accuracy(states, labels):.2f}")
