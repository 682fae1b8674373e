"""Loads a model together with the image encoder that a method stored in its folder."""

from jax.sharding import Mesh

from conversion.checkpoint import Checkpoint
from conversion.filenames import FUSION_FOLDER, IGVLM_FOLDER
from frism_jax.methods.igvlm.adapter import IGVLMAdapter
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.visionfuse.encoder import FusionEncoder
from frism_jax.methods.visionfuse.files import read_fusion
from frism_jax.models.loading import load_weights, model_without_weights, read_params
from frism_jax.models.model import Model


def load_model(
    checkpoint: Checkpoint, mesh: Mesh | None = None, dtype: str = "float32", fused: bool | None = None
) -> Model:
    """Loads a checkpoint onto `mesh`, with its iGVLM adapter or its VisionFuse members if it has any.

    Every file is checked before the model's weights are read.

    Args:
        fused: Whether attention uses a fused kernel. By default it does wherever an accelerator can.
    """
    source = checkpoint.source
    model = model_without_weights(checkpoint, mesh, dtype, fused)
    if IGVLM_FOLDER in source.addon_folders:
        stored = StoredAdapter(source)
        stored.check_fit(checkpoint, model.table)
        model = model.replace(guide=IGVLMAdapter.load(stored, model.module, model.mesh, model.dtype.name))
    if FUSION_FOLDER in source.addon_folders:
        options, sources = read_fusion(source)
        plans = [
            model_without_weights(Checkpoint(member), model.mesh, dtype, fused, with_decoder=False)
            for member in sources
        ]
        model = model.replace(fusion=FusionEncoder(options), members=tuple(map(read_params, plans)))
    return load_weights(model)
