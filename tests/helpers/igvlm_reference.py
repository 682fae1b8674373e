"""Tiny CLIP and SigLIP models, and iGVLM written out in torch around transformers' own modules."""

import jax
import numpy as np
import tokenizers
import torch
import transformers

from conversion.source import locate
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, encode_instructions
from frism_jax.methods.igvlm.layers import init_adapter_params
from frism_jax.methods.igvlm.options import IGVLMOptions
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.parallel.mesh import make_mesh
from tests.helpers import families, tiny


def build_encoders(folder, kind, text_width=18):
    text = families.TOWER | {"hidden_size": text_width, "vocab_size": 260, "max_position_embeddings": 40}
    text |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    vision = families.TOWER | {"image_size": 12, "patch_size": 4}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    tiny.randomise(transformers.AutoModel.from_config(config), 7).save_pretrained(folder)
    words = tiny.tokenizer()
    marks = [("<|im_start|>", 1), ("<|endoftext|>", 0)]
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|endoftext|>", special_tokens=marks
    )
    words.pad_token = "<|endoftext|>"
    words.save_pretrained(folder)
    if kind == "clip":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    else:
        images = transformers.SiglipImageProcessorPil(size={"height": 12, "width": 12})
    images.save_pretrained(folder)
    return folder


@torch.no_grad()
def their_meaning(name, texts):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = transformers.CLIPTextModel if config.model_type == "clip" else transformers.SiglipTextModel
    options = {"padding": "max_length", "truncation": True, "max_length": config.text_config.max_position_embeddings}
    ids = transformers.AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt", **options)["input_ids"]
    return kind.from_pretrained(name, dtype=torch.float32).eval()(input_ids=ids)


def text_encoder_error(name, texts):
    """The largest difference of the states or the pooled vector, over the largest entry."""
    text, theirs = TextModel.open(locate(name)), their_meaning(name, texts)
    ours = encode_instructions(
        IGVLMAdapter({}, text.load(make_mesh(), "float32"), text, IGVLMOptions()), text.tokenize(texts)
    )
    pairs = (ours.states, theirs.last_hidden_state.numpy()), (ours.pooled, theirs.pooler_output.numpy())
    return max(np.abs(own - other).max() / np.abs(other).max() for own, other in pairs)


def wrapped(model, encoder, noise=0.0, **options):
    """The model with a fresh guide, or with `noise` on all its parameters as if it had been trained."""
    text, own, rng = TextModel.open(locate(encoder)), IGVLMOptions(**options), np.random.default_rng(0)
    params = init_adapter_params(model.module, own, text.module.blocks.width, jax.random.key(0))
    params = jax.tree.map(lambda x: np.asarray(x) + noise * rng.standard_normal(x.shape, np.float32), params)
    return model.replace(guide=IGVLMAdapter(params, text.load(model.mesh, "float32"), text, own))


@torch.no_grad()
def their_llava_logits(theirs, encoder, steering, inputs, question, pooled=False):
    """y = Z(norm(y_dynamic)) + y_static at LLaVA's last block but one, with hooks on the steered blocks' norms."""
    own, tower = jax.tree.map(lambda x: torch.tensor(np.asarray(x)), steering), theirs.model.vision_tower

    def normed_linear(x, norm, linear):
        x = torch.nn.functional.layer_norm(x, x.shape[-1:], own[norm]["scale"], own[norm]["bias"], 1e-6)
        return x @ own[linear]["kernel"] + own[linear]["bias"]

    def features():
        return tower(torch.tensor(inputs["pixel_values"]), output_hidden_states=True).hidden_states[-2]

    condition = normed_linear(their_meaning(encoder, [question]).pooler_output[0], "text_norm", "text_proj")
    values, static, hooks = (condition @ own["adaln_kernel"] + own["adaln_bias"][:, 0]), features(), []
    for block, (a1, a2, b1, b2) in zip(
        tower.encoder.layers[-1 - len(values) : -1], values.view(-1, 4, 24), strict=True
    ):
        for norm, a, b in ((block.layer_norm1, a1, b1), (block.layer_norm2, a2, b2)):
            hooks.append(norm.register_forward_hook(lambda module, given, y, a=a, b=b: y * (1 + a) + b))
    fused = static + normed_linear(features(), "fusion_norm_0", "fusion_0")
    for hook in hooks:
        hook.remove()
    ids = torch.tensor(inputs["input_ids"])
    embedded = theirs.get_input_embeddings()(ids)
    embedded[ids == theirs.config.image_token_id] = theirs.model.multi_modal_projector(fused[0, 1:])
    if pooled:
        start, *_, last = torch.where(ids[0] == theirs.config.image_token_id)[0].tolist()
        mean = embedded[:, start : last + 1].mean(dim=1, keepdim=True)
        embedded = torch.cat([embedded[:, :start], mean, embedded[:, last + 1 :]], dim=1)
    return theirs(inputs_embeds=embedded).logits.numpy()
