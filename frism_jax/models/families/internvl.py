"""InternVL3, in the `-hf` layout and the original: a tower with layer scale, a pixel shuffle and an MLP."""

import dataclasses
import functools
import json
import types
from typing import Any

from jaxtyping import Array, Float
from PIL import Image

from conversion import names
from conversion.errors import InputError
from conversion.source import Source
from frism_jax.models import family
from frism_jax.models.decoder import decoder_rules
from frism_jax.models.families import llava, towers
from frism_jax.models.families.text import decoder_config
from frism_jax.models.family import ImageInputs, ModelConfig, TowerInputs
from frism_jax.models.vit import States, layer_norm
from frism_jax.processing.processor import Processor, read_template, read_tokenizer
from frism_jax.recipes import ImageOptions

_ORIGINAL_LIMITS = "original_patch_limits"
_IMAGE_TOKEN = "<IMG_CONTEXT>"
_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
"""The system prompt of the original checkpoints' conversation `internvl2_5`."""
_TURNS = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n{{ system }}<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class InternVL(family.LanguageModel):
    taps_replace_last = True

    def setup(self) -> None:
        super().setup()
        self.projector_norm = layer_norm(1e-5)
        self.projector = family.Projector(self.config, self.config.decoder.width)

    def project(self, outputs: list[States]) -> Float[Array, "tiles tokens width"]:
        x = family.pixel_shuffle(outputs[0][:, 1:], self.config.projector.shuffle)
        return self.projector(self.projector_norm(x))


def _tower(tower: Any, layer: int, **options: Any) -> Any:
    taps = () if layer == -1 else towers.taps(layer, tower.num_hidden_layers)
    rms_norm = tower.norm_type == "rms_norm"
    return towers.plain_tower(tower, class_token=True, layer_scale=True, rms_norm=rms_norm, taps=taps, **options)


def _config(config: Any) -> ModelConfig:
    tower = config.vision_config
    if not tower.use_absolute_position_embeddings or config.vision_feature_select_strategy != "default":
        raise InputError("only use_absolute_position_embeddings and the default vision_feature_select_strategy work")
    options = {"qkv_bias": tower.attention_bias, "qk_norms": tower.use_qk_norm, "last_norm": not tower.use_mean_pooling}
    return ModelConfig(
        decoder_config(config.text_config, config.tie_word_embeddings),
        _tower(tower, config.vision_feature_layer, **options),
        config.image_token_id,
        family.ProjectorConfig(round(1 / config.downsample_ratio), config.projector_hidden_act),
    )


def _original_config(source: Source) -> ModelConfig:
    import transformers

    config = source.config
    tower = {"norm_type": "rms_norm", "layer_norm_eps": 1e-6, "hidden_act": "gelu"} | config["vision_config"]
    expected = {"ps_version": "v2", "template": "internvl2_5", "use_thumbnail": True, "dynamic_image_size": True}
    expected |= {"use_backbone_lora": 0, "use_llm_lora": 0, "force_image_size": tower["image_size"]}
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise InputError(f"{key} is {config[key]}, and only {value} is implemented")
    text = {key: value for key, value in config["llm_config"].items() if key != "auto_map"}
    if text["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(f"the language model '{text['model_type']}' is not implemented")
    options = {"qkv_bias": tower["qkv_bias"], "qk_norms": tower["qk_normalization"], "last_norm": False}
    return ModelConfig(
        decoder_config(transformers.AutoConfig.for_model(**text)),
        _tower(types.SimpleNamespace(**tower), config.get("select_layer", -1), fused_qkv=True, **options),
        _image_token_id(source),
        family.ProjectorConfig(round(1 / config["downsample_ratio"])),
    )


def _image_token_id(source: Source) -> int:
    if (token_id := read_tokenizer(source).get_added_vocab().get(_IMAGE_TOKEN)) is None:
        raise InputError(f"its tokenizer has no {_IMAGE_TOKEN}")
    return token_id


def _original_limits(image_processor: Any) -> list[int]:
    """Returns the fewest and the most tiles that the model had before any image options were stored in it."""
    return getattr(image_processor, _ORIGINAL_LIMITS, None) or [
        image_processor.min_patches,
        image_processor.max_patches,
    ]


def _tile_limits(config: ModelConfig, image_processor: Any, options: ImageOptions) -> tuple[int, int]:
    """Returns the fewest and the most tiles of an image."""
    assert config.vision and config.vision.image_size
    if options.split_images is False:
        return 1, 1
    area = config.vision.image_size**2
    default_least, default_most = image_processor.min_patches, image_processor.max_patches
    if options.image_options != ImageOptions():
        default_least, default_most = _original_limits(image_processor)
    least = -(-options.min_pixels // area) if options.min_pixels else default_least
    most = max(default_most, least)
    if options.max_pixels:
        most = min(most, max(1, options.max_pixels // area))
    return min(least, most), most


def _stored_options(config: ModelConfig, image_processor: Any, options: ImageOptions) -> family.StoredOptions:
    """transformers' processor always asks for tiles, so an image that is not split is stored as a limit of one."""
    least, most = _tile_limits(config, image_processor, options)
    return family.StoredOptions(
        {"min_patches": least, "max_patches": most, _ORIGINAL_LIMITS: _original_limits(image_processor)}, {}
    )


def _original_stored_options(config: ModelConfig, image_processor: Any, options: ImageOptions) -> family.StoredOptions:
    least, most = _tile_limits(config, image_processor, options)
    return family.StoredOptions(
        {}, {"min_dynamic_patch": least, "max_dynamic_patch": most, _ORIGINAL_LIMITS: _original_limits(image_processor)}
    )


def _expand(
    config: ModelConfig, processor: Processor, image: Image.Image, options: ImageOptions
) -> tuple[str, ImageInputs]:
    """The pixel limits bound the number of tiles. Several tiles are followed by a thumbnail."""
    assert config.vision and config.vision.image_size
    image_processor, tile = processor.image_processor, config.vision.image_size
    least, most = _tile_limits(config, image_processor, options)
    settings = {"crop_to_patches": options.split_images is not False, "min_patches": least, "max_patches": most}
    tiles = image_processor(image, **settings, input_data_format="channels_first", return_tensors="np")["pixel_values"]
    count = len(tiles) * (tile // config.vision.patch_size // config.projector.shuffle) ** 2
    return f"<img>{_IMAGE_TOKEN * count}</img>", {"pixel_values": tiles}


def _processor(source: Source, config: ModelConfig) -> Processor:
    from transformers import GotOcr2ImageProcessorPil

    tokenizer, images = read_tokenizer(source), GotOcr2ImageProcessorPil.from_pretrained(source.folder)
    template = read_template(source, tokenizer)
    return Processor(tokenizer, images, template, _IMAGE_TOKEN, functools.partial(_expand, config))


def _original_processor(source: Source, config: ModelConfig) -> Processor:
    """These checkpoints keep their prompt format and their tiling in code, so both are written out here."""
    from transformers import GotOcr2ImageProcessorPil, image_utils

    assert config.vision
    images = GotOcr2ImageProcessorPil(
        size=dict.fromkeys(("height", "width"), config.vision.image_size),
        image_mean=image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=image_utils.IMAGENET_DEFAULT_STD,
        min_patches=source.config.get("min_dynamic_patch", 1),
        max_patches=source.config.get("max_dynamic_patch", 12),
    )
    setattr(images, _ORIGINAL_LIMITS, source.config.get(_ORIGINAL_LIMITS))
    system = json.dumps(source.config.get("system_message") or _SYSTEM, ensure_ascii=False)
    template = f"{{% set system = {system} %}}{_TURNS}"
    expand = functools.partial(_expand, config)
    return Processor(read_tokenizer(source), images, template, _IMAGE_TOKEN, expand, end_of_turn="<|im_end|>")


def _rules(
    tower: str, embeddings: tuple[str, str, str], layers: dict[str, str], mlp: tuple[str, ...]
) -> list[names.Rule]:
    patches, class_token, positions = (f"{tower}embeddings.{name}" for name in embeddings)
    block = tower + layers.pop("block")
    return [
        *names.linear(patches, "vision/patches", names.CONV),
        names.Rule(class_token, "vision/class_token", ones=2),
        names.Rule(positions, "vision/positions", ones=1),
        *towers.block_rules(block, layers | {"fc1": "mlp.fc1", "fc2": "mlp.fc2"}),
        *names.norm(f"{tower}layernorm", "vision/norm"),
        *names.norm(mlp[0], "projector_norm"),
        *names.linear(mlp[1], "projector/fc1"),
        *names.linear(mlp[2], "projector/fc2"),
    ]


_VISION = family.ImageProcessing(
    Processor.prepare,
    lambda config, pixel_values: [TowerInputs(family.whole_tiles(config, pixel_values))],
    _processor,
    _stored_options,
)
FAMILY = family.Family(
    InternVL,
    _config,
    decoder_rules("model.language_model.")
    + _rules(
        "model.vision_tower.",
        ("patch_embeddings.projection", "cls_token", "position_embeddings"),
        {"block": "encoder.layer.{}.", "attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"}
        | {part: f"attention.{part}" for part in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm")}
        | {"o_proj": "attention.projection_layer", "attention_scale": "lambda_1", "mlp_scale": "lambda_2"},
        tuple(f"model.multi_modal_projector.{name}" for name in ("layer_norm", "linear_1", "linear_2")),
    ),
    _VISION,
    llava.OLDER_NAMES,
    unused=("embeddings.mask_token",),
)
ORIGINAL = family.Family(
    InternVL,
    _original_config,
    decoder_rules("language_model.model.", head="language_model.lm_head")
    + _rules(
        "vision_model.",
        ("patch_embedding", "class_embedding", "position_embedding"),
        {"block": "encoder.layers.{}.", "attention_norm": "norm1", "mlp_norm": "norm2", "qkv_proj": "attn.qkv"}
        | {"q_norm": "attn.q_norm", "k_norm": "attn.k_norm", "o_proj": "attn.proj"}
        | {"attention_scale": "ls1", "mlp_scale": "ls2"},
        ("mlp1.0", "mlp1.1", "mlp1.3"),
    ),
    dataclasses.replace(_VISION, processor=_original_processor, stored_options=_original_stored_options),
    remote=True,
)
