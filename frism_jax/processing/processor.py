"""A tokenizer with an image processor, for the families whose processor in transformers needs torchvision."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from conversion.adapter_files import stored_templates
from conversion.errors import InputError
from conversion.source import Source
from frism_jax.data.images import as_pictures
from frism_jax.models.family import ImageInputs, ModelConfig
from frism_jax.recipes import ImageOptions


def read_tokenizer(source: Source) -> Any:
    import transformers

    # With no config of its own, transformers would read the checkpoint's, and offer to run its code.
    is_foreign = "auto_map" in source.config and source.config.get("model_type") not in transformers.CONFIG_MAPPING
    config = {"config": transformers.PreTrainedConfig()} if is_foreign else {}
    return transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False, **config)


def read_template(source: Source, tokenizer: Any = None) -> str | None:
    """The processor's chat template, which knows of images where the tokenizer's may not. In transformers' order."""
    if templates := stored_templates(source):
        return templates[0]
    return None if tokenizer is None else tokenizer.chat_template


@dataclasses.dataclass
class Processor:
    """Is called as transformers' processors are, and returns NumPy arrays."""

    tokenizer: Any
    image_processor: Any
    chat_template: str | None
    image_token: str
    expand: Callable[["Processor", Image.Image, ImageOptions], tuple[str, ImageInputs]]
    """The text that replaces an image's token, and the image's inputs."""
    marks_images: bool = False
    """Whether transformers' model wants `mm_token_type_ids`."""
    end_of_turn: str | None = None
    """A stop token that the checkpoint's generation config does not name."""

    def __call__(
        self,
        *,
        text: str | Sequence[str],
        images: Any = None,
        videos: Any = None,
        return_tensors: str = "np",
        max_pixels: int | None = None,
        min_pixels: int | None = None,
        split_images: bool | None = None,
        **tokenizer_options: Any,
    ) -> Any:
        """`images` is an image or a path, a list of them or a list for each text."""
        from transformers import BatchFeature

        if videos is not None:
            raise InputError("Video input is not implemented. Pass frames as images.")
        if return_tensors != "np":
            raise InputError("This processor returns NumPy arrays. Pass return_tensors='np'.")
        texts, options = [text] if isinstance(text, str) else text, ImageOptions(max_pixels, min_pixels, split_images)
        expanded = [self.expand(self, image, options) for image in _flat(images)]
        if (marks := sum(text.count(self.image_token) for text in texts)) != len(expanded):
            raise InputError(f"The text has {marks} of {self.image_token}, but there are {len(expanded)} images.")
        spans = (span for span, _ in expanded)
        pieces = [text.split(self.image_token) for text in texts]
        filled = [first + "".join(next(spans) + piece for piece in rest) for first, *rest in pieces]
        result = dict(self.tokenizer(filled, return_tensors="np", return_token_type_ids=False, **tokenizer_options))
        if self.marks_images:
            is_image = result["input_ids"] == self.tokenizer.convert_tokens_to_ids(self.image_token)
            result["mm_token_type_ids"] = is_image.astype(np.int64)
        names = expanded[0][1] if expanded else ()
        return BatchFeature(result | {name: np.concatenate([inputs[name] for _, inputs in expanded]) for name in names})

    @staticmethod
    def prepare(
        config: ModelConfig, processor: "Processor", image: Image.Image, options: ImageOptions
    ) -> tuple[Sequence[int], ImageInputs]:
        span, inputs = processor.expand(processor, image, options)
        return processor.tokenizer.encode(span, add_special_tokens=False), inputs

    def apply_chat_template(self, conversation: Any, **options: Any) -> Any:
        """The conversation as text, with one token for each image."""
        if options.pop("tokenize", False):
            raise InputError("This processor's template returns text. Pass that and the images to the processor.")
        return self.tokenizer.apply_chat_template(
            conversation, chat_template=self.chat_template, tokenize=False, **options
        )

    def decode(self, token_ids: Any, **options: Any) -> str:
        return self.tokenizer.decode(token_ids, **options)

    def batch_decode(self, token_ids: Any, **options: Any) -> list[str]:
        return self.tokenizer.batch_decode(token_ids, **options)


def _flat(images: Any) -> list[Image.Image]:
    if isinstance(images, list | tuple):
        return [image for item in images for image in _flat(item)]
    if isinstance(images, Image.Image):
        return [images]
    return [] if images is None else [picture.open() for picture in as_pictures([images])]
