"""The families that can be run, a small file each. docs/families.md says how to add one."""

from frism_jax.models.families import internvl, llava, qwen_vl, smolvlm, text

FAMILIES = {
    **dict.fromkeys(text.LANGUAGE_MODELS, text.FAMILY),
    "idefics3": smolvlm.FAMILY,
    "qwen2_vl": qwen_vl.QWEN2,
    "qwen2_5_vl": qwen_vl.QWEN2_5,
    "qwen3_vl": qwen_vl.QWEN3,
    "internvl": internvl.FAMILY,
    "internvl_chat": internvl.ORIGINAL,
    "llava": llava.FAMILY,
    "llava_next": llava.NEXT,
}
"""By the `model_type` of config.json."""
