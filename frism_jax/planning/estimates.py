"""Estimates of the temporary memory that programs need, in bytes on one device, for when no compiler can be asked.

The integer factors count the arrays of each size that are live at once. docs/scaling.md compares the results with the
TPU compiler's. Throughout, a batch has `rows` sequences of `length` tokens, and `itemsize` is the bytes per weight.
"""

from typing import Any

from frism_jax.models.decoder import DecoderConfig
from frism_jax.models.vit import ViTConfig
from frism_jax.parallel.mesh import AnyMesh, batch_shards
from frism_jax.training.losses import CHUNK_TOKENS

_FLOAT32_BYTES = 4


def logits_bytes(config: DecoderConfig) -> int:
    """Estimates the loss: a chunk of the student's and of the teacher's logits, their exponentials, and a gradient."""
    return 5 * _FLOAT32_BYTES * CHUNK_TOKENS * config.vocab_size


def forward_bytes(config: DecoderConfig, mesh: AnyMesh, rows: int, length: int, itemsize: int) -> int:
    """Estimates a forward pass: one block's activations, and its weights, gathered from their FSDP shards."""
    attention_parameters = 2 * config.width * (config.heads + config.kv_heads) * config.head_size
    mlp_parameters = 3 * config.width * config.mlp_width
    gathered_weights = (attention_parameters + mlp_parameters) * itemsize // mesh.shape["tensor"]
    return _block_bytes(config, mesh, rows, length, itemsize) + gathered_weights


def training_step_bytes(
    config: DecoderConfig, mesh: AnyMesh, rows: int, length: int, itemsize: int, layer_parameters: int
) -> int:
    """Estimates a training step: every layer's saved input, plus the larger of one block and the loss.

    `layer_parameters` counts the frozen numbers that one layer reads, including the factors of its deltas.
    """
    saved_inputs = config.depth * rows // batch_shards(mesh) * length * config.width * itemsize

    forward_and_backward = 2 * _block_bytes(config, mesh, rows, length, itemsize)
    gathered_and_folded_weights = 2 * layer_parameters * itemsize // mesh.shape["tensor"]
    block = forward_and_backward + gathered_and_folded_weights

    # The backward pass multiplies by the head's transpose in float32.
    head = _FLOAT32_BYTES * config.vocab_size * config.width // (mesh.shape["fsdp"] * mesh.shape["tensor"])
    loss = logits_bytes(config) + head
    return saved_inputs + max(block, loss)


def suffix_bytes(config: DecoderConfig, mesh: AnyMesh, rows: int, length: int, itemsize: int, count: int) -> int:
    """Estimates what `Decoder.forward_suffix` adds to a training step, for a suffix of `count` tokens."""
    keys_and_values = 2 * config.depth * config.kv_heads * config.head_size * itemsize
    scores_and_gradients = 4 * _FLOAT32_BYTES * config.heads * count
    tokens = rows // batch_shards(mesh) * length
    return tokens * (keys_and_values + scores_and_gradients) // mesh.shape["tensor"]


def vision_bytes(config: ViTConfig, view: Any, itemsize: int) -> int:
    """Estimates the vision tower's forward pass on one view: a block's activations in float32, and its weights.

    `view` has the shapes of the tower's input, which is one tile or one image's `Patches`.
    """
    patches_per_side = (config.image_size or 0) // config.patch_size
    patches = view.visible.shape[1] if config.frames else patches_per_side**2
    activations = _FLOAT32_BYTES * patches * (3 * config.mlp_width + 6 * config.width)
    scores_and_weights = 0 if config.kernel else 2 * _FLOAT32_BYTES * config.heads * patches**2
    block_parameters = 12 * config.width**2
    return activations + scores_and_weights + block_parameters * itemsize


def _block_bytes(config: DecoderConfig, mesh: AnyMesh, rows: int, length: int, itemsize: int) -> int:
    """Estimates the activations of one decoder block's forward pass."""
    local_rows = rows // batch_shards(mesh)
    tensor_shards = mesh.shape["tensor"]
    activations = local_rows * length * itemsize * (3 * config.mlp_width // tensor_shards + 6 * config.width)
    if config.kernel:
        return activations
    scores_and_weights = 2 * _FLOAT32_BYTES * local_rows * config.heads * length**2 // tensor_shards
    return activations + scores_and_weights
