"""The names of the files in a model's folder."""

import fnmatch
from collections.abc import Iterable

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ORBAX_MANIFEST = "orbax/manifest.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
LICENCE_FOLDER = "licenses"

IGVLM_FOLDER = "igvlm"
SOFT_PROMPT_FOLDER = "soft_prompt"
FUSION_FOLDER = "visionfuse"
ADDON_FOLDERS = (IGVLM_FOLDER, SOFT_PROMPT_FOLDER, FUSION_FOLDER)
"""The trained parts of a model that transformers does not load. They are copied wherever its tokenizer is."""
NOT_FOR_TRANSFORMERS = (
    "this model has a trained part that transformers cannot run. Install frism-jax, and use frism_jax.load(MODEL)"
)
"""The value of `transformers_weights` in the config of a model that has such a part. transformers takes it for the
name of a file, and quotes it in its error."""

_ADDON_PATTERNS = tuple(f"{name}/*" for name in ADDON_FOLDERS)
WEIGHT_PATTERNS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.ot", "*.tflite"),
)
"""Files of weights, in the format of any framework."""
SIDE_FILE_PATTERNS = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.md", "*.py"),
    *("LICENSE*", "NOTICE*", "LICENCE*", "COPYING*", f"{LICENCE_FOLDER}/*"),
    *_ADDON_PATTERNS,
)
"""The files that are downloaded as soon as a model is named. Its weights are downloaded when they are opened."""
BEHAVIOUR_PATTERNS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.*"),
    *("preprocessor_config.json", "processor_config.json"),
    *_ADDON_PATTERNS,
)
"""The files that decide how a model behaves. It loads without most of them, so their absence would go unnoticed."""


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a file's name matches one of some shell patterns."""
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
