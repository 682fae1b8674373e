"""Loads a model together with the image encoder that a method stored in its folder."""

from jax.sharding import Mesh

from conversion.reader import Checkpoint
from conversion.source import FUSION_FOLDER, IGVLM_FOLDER
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.visionfuse.files import read_fusion
from frism_jax.models.loading import load_plain_model, plan_model, read_weights
from frism_jax.models.model import Model


def load_model(
    checkpoint: Checkpoint, mesh: Mesh | None = None, dtype: str = "float32", fused: bool | None = None
) -> Model:
    """Loads a checkpoint onto `mesh`, with its iGVLM adapter or its VisionFuse members if it has any."""
    model, source = load_plain_model(checkpoint, mesh, dtype, fused), checkpoint.source
    if IGVLM_FOLDER in source.attached:
        stored = StoredAdapter(source)
        stored.check_fit(checkpoint, model.table)
        model = model.replace(guide=stored.load(model.module, model.mesh, model.dtype.name))
    if FUSION_FOLDER in source.attached:
        fusion, others = read_fusion(source)
        plans = [plan_model(Checkpoint(other), model.mesh, dtype, fused, with_decoder=False) for other in others]
        model = model.replace(fusion=fusion, members=tuple(map(read_weights, plans)))
    return model
