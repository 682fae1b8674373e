"""Builds LoRA adapters with peft."""

import peft
import torch
import transformers


def make_adapter(base, folder, **config):
    """Returns the base's weights with the adapter folded in by peft."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | config
    model = peft.get_peft_model(load_llm(base), peft.LoraConfig(**settings))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload().state_dict()


def load_llm(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
