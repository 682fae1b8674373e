"""What programs need while they run, in bytes on one device, where no compiler can be asked.

The factors count the arrays that are live at once. docs/scaling.md sets the results beside the TPU compiler's.
`size` is the bytes of one weight.
"""

from typing import Any

from frism_jax.models.decoder import DecoderConfig
from frism_jax.models.vit import ViTConfig
from frism_jax.parallel.mesh import AnyMesh, batch_shards
from frism_jax.training.losses import CHUNK_TOKENS


def _block(c: DecoderConfig, mesh: AnyMesh, rows: int, length: int, size: int) -> int:
    """The activations of one block's forward pass."""
    rows, tensor = rows // batch_shards(mesh), mesh.shape["tensor"]
    scores = 0 if c.kernel else 2 * 4 * rows * c.heads * length**2 // tensor
    return rows * length * size * (3 * c.mlp_width // tensor + 6 * c.width) + scores


def logits(c: DecoderConfig) -> int:
    """A chunk of the student's and of the teacher's, their exponentials, and a gradient."""
    return 5 * 4 * CHUNK_TOKENS * c.vocab_size


def forward(c: DecoderConfig, mesh: AnyMesh, rows: int, length: int, size: int) -> int:
    layer = c.width * (3 * c.mlp_width + 2 * (c.heads + c.kv_heads) * c.head_size)
    return _block(c, mesh, rows, length, size) + layer * size // mesh.shape["tensor"]


def step(c: DecoderConfig, mesh: AnyMesh, rows: int, length: int, size: int, layer: int) -> int:
    """Each layer's input, a block forward and backward, and a layer's `layer` frozen entries, gathered and folded."""
    inputs = c.depth * rows // batch_shards(mesh) * length * c.width * size
    weights = 2 * layer * size // mesh.shape["tensor"]
    head = 4 * c.vocab_size * c.width // (mesh.shape["fsdp"] * mesh.shape["tensor"])  # In float32, for its transpose.
    return inputs + max(2 * _block(c, mesh, rows, length, size) + weights, logits(c) + head)


def ends(c: DecoderConfig, mesh: AnyMesh, rows: int, length: int, size: int, count: int) -> int:
    """What `read_ends` adds to a step: the keys and values, and the scores of `count` tokens with their gradients."""
    a_token = 2 * c.depth * c.kv_heads * c.head_size * size + 4 * 4 * c.heads * count
    return rows // batch_shards(mesh) * length * a_token // mesh.shape["tensor"]


def vision(c: ViTConfig, view: Any, size: int) -> int:
    patches = view.real.shape[1] if c.frames else ((c.image_size or 0) // c.patch_size) ** 2
    scores = 0 if c.kernel else 2 * 4 * c.heads * patches**2
    return 4 * patches * (3 * c.mlp_width + 6 * c.width) + scores + 12 * c.width**2 * size
