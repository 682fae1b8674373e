"""A new LLaVA from a vision tower, a fresh projector and a language model, as a checkpoint that copies nothing."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from conversion.errors import InputError, first_line
from conversion.files import write_json
from conversion.reader import BUFFERS, Checkpoint, TensorSpec
from conversion.source import Source, scratch_folder
from frism_jax.cache import digest
from frism_jax.models.families.text import LANGUAGE_MODELS
from frism_jax.processing.chat import generation_settings
from frism_jax.processing.processor import read_tokenizer

_IMAGE = "<image>"
_TOWERS = ("clip", "clip_vision_model", "siglip", "siglip_vision_model")
_VOCABULARY_STEP = 64
_PARTS_TO_TEXT = (
    "{%- set flat = namespace(turns=[], text='') %}{%- for turn in messages %}{%- set flat.text = '' %}"
    "{%- if turn.content is string %}{%- set flat.text = turn.content %}{%- else %}{%- for part in turn.content %}"
    "{%- set flat.text = flat.text + ('<image>\\n' if part.type == 'image' else part.text) %}{%- endfor %}{%- endif %}"
    "{%- set flat.turns = flat.turns + [{'role': turn.role, 'content': flat.text}] %}{%- endfor %}"
    "{%- set messages = flat.turns %}"
)
_VICUNA = (
    "{%- for turn in messages %}{{ '' if turn.role == 'system' else turn.role | upper + ': ' }}{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else ' ' }}{%- endfor %}"
    "{%- if add_generation_prompt %}ASSISTANT:{%- endif %}"
)
"""For a language model without a template."""


def llava_config(tower: Source, llm: Source, image_token: int) -> Any:
    """As in LLaVA-1.5, the projector reads the tower's last block but one."""
    import transformers

    if tower.config.get("model_type") not in _TOWERS:
        raise InputError(f"{tower.name} is not a CLIP or SigLIP model. Name one as vision_tower.")
    if llm.config.get("model_type") not in LANGUAGE_MODELS:
        raise InputError(f"{llm.name} is not a language model of {', '.join(LANGUAGE_MODELS)}. Name one as llm.")
    vision, text = (transformers.AutoConfig.from_pretrained(s.folder, trust_remote_code=False) for s in (tower, llm))
    vision = getattr(vision, "vision_config", vision)
    is_clip = vision.model_type == "clip_vision_model"
    if not is_clip:
        vision.vision_use_head = False
    if image_token >= text.vocab_size:
        text.vocab_size = (image_token // _VOCABULARY_STEP + 1) * _VOCABULARY_STEP
    return transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=image_token,
        image_seq_length=(vision.image_size // vision.patch_size) ** 2,
        vision_feature_select_strategy="default" if is_clip else "full",
        tie_word_embeddings=text.tie_word_embeddings,
        architectures=["LlavaForConditionalGeneration"],
    )


def assembled_source(tower: Source, llm: Source) -> Source:
    """The config and the processor, in a temporary folder."""
    import transformers

    llava_config(tower, llm, 0)
    kind = transformers.CLIPImageProcessorPil if "clip" in tower.config["model_type"] else None
    try:
        tokenizer = read_tokenizer(llm)
        images = (kind or transformers.SiglipImageProcessorPil).from_pretrained(tower.folder)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(
            f"Cannot load the tokenizer of {llm.name} or the image processor of {tower.name} ({first_line(error)}). "
            "Copy those files from the original models."
        ) from error
    tokenizer.add_tokens([_IMAGE], special_tokens=True)
    config = llava_config(tower, llm, tokenizer.convert_tokens_to_ids(_IMAGE))
    template = _PARTS_TO_TEXT + (tokenizer.get_chat_template() if tokenizer.chat_template else _VICUNA)
    config.save_pretrained(folder := scratch_folder())
    transformers.LlavaProcessor(
        images,
        tokenizer,
        config.vision_config.patch_size,
        config.vision_feature_select_strategy,
        template,
        num_additional_image_tokens=int(bool(kind)),
    ).save_pretrained(folder)
    tokens = {key: value for key, value in generation_settings(llm).items() if key.endswith("_token_id")}
    write_json(folder / "generation_config.json", tokens)
    return Source(f"{tower.name} with {llm.name}", folder)


class Assembled(Checkpoint):
    def __init__(self, source: Source, tower: Checkpoint, llm: Checkpoint, seed: int) -> None:
        self.source, self.files, self.specs, self._parts = source, {}, {}, (tower, llm, seed)
        self._readers: dict[str, Callable[[range], np.ndarray]] = {}
        text, vision = source.config["text_config"], source.config["vision_config"]
        for name, spec in tower.specs.items():
            own = name.removeprefix("vision_model.")
            if own.startswith(("embeddings.", "encoder.", "pre_layrnorm.", "post_layernorm.")):
                self._add(f"vision_tower.vision_model.{own}", spec, functools.partial(tower.read_rows, name))
        for name, spec in llm.specs.items():
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                longer = TensorSpec((text["vocab_size"], spec.shape[1]), spec.dtype)
                self._add(f"language_model.{name}", longer, functools.partial(_with_new_rows, llm, name))
            else:
                self._add(f"language_model.{name}", spec, functools.partial(llm.read_rows, name))
        rng, width = np.random.default_rng(seed), text["hidden_size"]
        dtype = next(spec.dtype for spec in llm.specs.values() if spec.is_float)
        for layer, inputs in (("linear_1", vision["hidden_size"]), ("linear_2", width)):
            for part, shape in (("weight", (width, inputs)), ("bias", (width,))):
                value = np.atleast_2d(rng.uniform(-1, 1, shape) * inputs**-0.5).astype(dtype)
                read = functools.partial(np.take, value, axis=0)
                self._add(f"multi_modal_projector.{layer}.{part}", TensorSpec(shape, dtype), read)

    def _add(self, name: str, spec: TensorSpec, read: Callable[[range], np.ndarray]) -> None:
        if not name.endswith(BUFFERS):
            self.specs[name], self._readers[name] = spec, read

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        return self._readers[name](rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        tower, llm, seed = self._parts
        return digest(tower.fingerprint, llm.fingerprint, seed)


def _with_new_rows(llm: Checkpoint, name: str, rows: range) -> np.ndarray:
    """A new token's row is the mean of the old ones, so that its logit is never the largest."""
    count = llm.specs[name].shape[0]
    old = llm.read_rows(name, range(min(rows.start, count), min(rows.stop, count)))
    if rows.stop <= count:
        return old
    mean = llm.read(name).mean(axis=0, dtype=np.float32).astype(old.dtype)
    return np.concatenate([old, np.tile(mean, (len(rows) - len(old), 1))])
