"""Assembles a new LLaVA from a vision tower, a language model and a fresh projector, without copying their weights."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from conversion.checkpoint import Checkpoint
from conversion.errors import InputError, first_line
from conversion.files import write_json
from conversion.source import Source, scratch_folder
from conversion.tensors import BUFFERS, TensorSpec
from frism_jax.cache import digest
from frism_jax.models.families.text import LANGUAGE_MODELS
from frism_jax.processing.chat import generation_settings
from frism_jax.processing.processor import read_tokenizer

_IMAGE_TOKEN = "<image>"
_TOWER_TYPES = ("clip", "clip_vision_model", "siglip", "siglip_vision_model")
_TOWER_TENSORS = ("embeddings.", "encoder.", "pre_layrnorm.", "post_layernorm.")
_VOCABULARY_MULTIPLE = 64

_PARTS_TO_TEXT = (
    "{%- set flat = namespace(turns=[], text='') %}{%- for turn in messages %}{%- set flat.text = '' %}"
    "{%- if turn.content is string %}{%- set flat.text = turn.content %}{%- else %}{%- for part in turn.content %}"
    "{%- set flat.text = flat.text + ('<image>\\n' if part.type == 'image' else part.text) %}{%- endfor %}{%- endif %}"
    "{%- set flat.turns = flat.turns + [{'role': turn.role, 'content': flat.text}] %}{%- endfor %}"
    "{%- set messages = flat.turns %}"
)
"""Stands before a language model's chat template, and turns each turn's images and texts into one string."""
_VICUNA_TEMPLATE = (
    "{%- for turn in messages %}{{ '' if turn.role == 'system' else turn.role | upper + ': ' }}{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else ' ' }}{%- endfor %}"
    "{%- if add_generation_prompt %}ASSISTANT:{%- endif %}"
)
"""The chat template for a language model that has none."""

_ReadRows = Callable[[range], np.ndarray]


def llava_config(tower: Source, llm: Source, image_token_id: int) -> Any:
    """Returns transformers' `LlavaConfig`. As in LLaVA-1.5, the projector reads the tower's second-to-last block."""
    import transformers

    if tower.config.get("model_type") not in _TOWER_TYPES:
        raise InputError(f"{tower.name} is not a CLIP or SigLIP model. Name one as vision_tower.")
    if llm.config.get("model_type") not in LANGUAGE_MODELS:
        raise InputError(f"{llm.name} is not a language model of {', '.join(LANGUAGE_MODELS)}. Name one as llm.")
    vision_config = transformers.AutoConfig.from_pretrained(tower.folder, trust_remote_code=False)
    vision_config = getattr(vision_config, "vision_config", vision_config)
    text_config = transformers.AutoConfig.from_pretrained(llm.folder, trust_remote_code=False)
    is_clip = vision_config.model_type == "clip_vision_model"
    if not is_clip:
        vision_config.vision_use_head = False
    if image_token_id >= text_config.vocab_size:
        text_config.vocab_size = (image_token_id // _VOCABULARY_MULTIPLE + 1) * _VOCABULARY_MULTIPLE
    return transformers.LlavaConfig(
        vision_config=vision_config,
        text_config=text_config,
        image_token_index=image_token_id,
        image_seq_length=(vision_config.image_size // vision_config.patch_size) ** 2,
        vision_feature_select_strategy="default" if is_clip else "full",
        tie_word_embeddings=text_config.tie_word_embeddings,
        architectures=["LlavaForConditionalGeneration"],
    )


def assembled_source(tower: Source, llm: Source) -> Source:
    """Writes the new model's config and processor to a temporary folder, and returns that as a source."""
    import transformers

    llava_config(tower, llm, image_token_id=0)  # This refuses other kinds of model before their files are read.
    is_clip = "clip" in tower.config["model_type"]
    image_processor_class = transformers.CLIPImageProcessorPil if is_clip else transformers.SiglipImageProcessorPil
    try:
        tokenizer = read_tokenizer(llm)
        image_processor = image_processor_class.from_pretrained(tower.folder)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(
            f"Cannot load the tokenizer of {llm.name} or the image processor of {tower.name} ({first_line(error)}). "
            "Copy those files from the original models."
        ) from error
    tokenizer.add_tokens([_IMAGE_TOKEN], special_tokens=True)
    config = llava_config(tower, llm, tokenizer.convert_tokens_to_ids(_IMAGE_TOKEN))
    text_template = tokenizer.get_chat_template() if tokenizer.chat_template else _VICUNA_TEMPLATE
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        chat_template=_PARTS_TO_TEXT + text_template,
        num_additional_image_tokens=1 if is_clip else 0,  # CLIP's class token.
    )

    folder = scratch_folder()
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    token_ids = {key: value for key, value in generation_settings(llm).items() if key.endswith("_token_id")}
    write_json(folder / "generation_config.json", token_ids)
    return Source(f"{tower.name} with {llm.name}", folder)


class AssembledCheckpoint(Checkpoint):
    """The checkpoint of a new LLaVA. `source` is the result of `assembled_source`, and `seed` draws the projector."""

    def __init__(self, source: Source, tower: Checkpoint, llm: Checkpoint, seed: int) -> None:
        super().__init__(source, _AssembledTensors(source.config, tower, llm, seed))
        self._tower = tower
        self._llm = llm
        self._seed = seed

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the two checkpoints and the projector's seed."""
        return digest(self._tower.fingerprint, self._llm.fingerprint, self._seed)


class _AssembledTensors:
    """A `TensorStore` that reads the tower's and the language model's tensors from their checkpoints."""

    def __init__(self, config: dict[str, Any], tower: Checkpoint, llm: Checkpoint, seed: int) -> None:
        self.specs: dict[str, TensorSpec] = {}
        self._readers: dict[str, _ReadRows] = {}
        self._add_tower(tower)
        self._add_language_model(llm, config["text_config"]["vocab_size"])
        dtype = next(spec.dtype for spec in llm.specs.values() if spec.is_float)
        self._add_projector(config["vision_config"]["hidden_size"], config["text_config"]["hidden_size"], dtype, seed)

    def _add_tower(self, tower: Checkpoint) -> None:
        for stored_name, spec in tower.specs.items():
            name = stored_name.removeprefix("vision_model.")
            if name.startswith(_TOWER_TENSORS):
                read = functools.partial(tower.read_rows, stored_name)
                self._add(f"vision_tower.vision_model.{name}", spec, read)

    def _add_language_model(self, llm: Checkpoint, vocab_size: int) -> None:
        for name, spec in llm.specs.items():
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                extended = TensorSpec((vocab_size, spec.shape[1]), spec.dtype)
                self._add(f"language_model.{name}", extended, functools.partial(_read_with_new_tokens, llm, name))
            else:
                self._add(f"language_model.{name}", spec, functools.partial(llm.read_rows, name))

    def _add_projector(self, tower_width: int, width: int, dtype: np.dtype, seed: int) -> None:
        """Draws the two linear layers uniformly within ±1/√inputs, as torch initialises them."""
        rng = np.random.default_rng(seed)
        for layer, inputs in (("linear_1", tower_width), ("linear_2", width)):
            for parameter, shape in (("weight", (width, inputs)), ("bias", (width,))):
                values = np.atleast_2d(rng.uniform(-1, 1, shape) * inputs**-0.5).astype(dtype)
                read = functools.partial(np.take, values, axis=0)
                self._add(f"multi_modal_projector.{layer}.{parameter}", TensorSpec(shape, dtype), read)

    def _add(self, name: str, spec: TensorSpec, read: _ReadRows) -> None:
        if not name.endswith(BUFFERS):
            self.specs[name] = spec
            self._readers[name] = read

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        """Returns these rows of the named tensor."""
        return self._readers[name](rows)


def _read_with_new_tokens(llm: Checkpoint, name: str, rows: range) -> np.ndarray:
    """Reads rows of an embedding or a head. A new token gets the mean row, so its logit is never the largest."""
    stored_count = llm.specs[name].shape[0]
    stored = llm.read_rows(name, range(min(rows.start, stored_count), min(rows.stop, stored_count)))
    if rows.stop <= stored_count:
        return stored
    mean = llm.read(name).mean(axis=0, dtype=np.float32).astype(stored.dtype)
    return np.concatenate([stored, np.tile(mean, (len(rows) - len(stored), 1))])
