"""Builds the members of a fusion."""

from tests.helpers import families, tiny


def on_base(vlm, base, folder, seed, size=0.04):
    """The VLM, with blocks that are a fine-tune of the base's."""
    tuned, tensors = tiny.tensors_of(tiny.tuned(base, folder.with_suffix(".llm"), seed, size)), tiny.tensors_of(vlm)
    for name in (name for name in tensors if ".layers." in name and "vision" not in name):
        tensors[name] = tuned["model.layers." + name.partition(".layers.")[2]]
    return families.rewritten(vlm, folder, tensors)
