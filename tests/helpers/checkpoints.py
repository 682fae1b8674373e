"""Tiny checkpoints with unusual vocabularies or architectures."""

import json

import transformers

from tests.helpers import tiny

EMBEDDING, HEAD = "model.text_model.embed_tokens.weight", "lm_head.weight"


def renumbered(source, folder):
    """A copy whose tokenizer has the ids 10 and 11 swapped."""
    content = json.loads((source / "tokenizer.json").read_text())
    vocab = {word: {10: 11, 11: 10}.get(id, id) for word, id in content["model"]["vocab"].items()}
    return tiny.reconfigured(source, folder, "tokenizer.json", model=content["model"] | {"vocab": vocab})


def build_other(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **ARCHITECTURES[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


ARCHITECTURES = {
    "gpt2": {"n_positions": 16},
    "gpt_neox": {"intermediate_size": 24},
    "phi3": {"intermediate_size": 24},
    "mixtral": {"intermediate_size": 24, "num_local_experts": 2, "num_key_value_heads": 1},
}
