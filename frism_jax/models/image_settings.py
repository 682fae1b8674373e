"""Stores the image options that a model was calibrated or trained with in its processor's config."""

from pathlib import Path
from typing import Any

from conversion.filenames import ADAPTER_CONFIG
from conversion.files import read_json, write_json
from conversion.model_files import copy_model_files
from conversion.source import Source
from frism_jax import progress
from frism_jax.models.loading import identify
from frism_jax.processing.processor import load_processor
from frism_jax.recipes import ImageOptions


def store_image_options(folder: Path, source: Source, options: ImageOptions) -> None:
    """Makes `options` the defaults of the model in `folder`, which was made from `source`, or is an adapter on it."""
    if options.image_options == ImageOptions():
        return
    family, config = identify(source)
    if not family.vision or not family.vision.stored_options:
        return
    image_processor = load_processor(source, family, config).image_processor
    settings = family.vision.stored_options(config, image_processor, options)
    if (folder / ADAPTER_CONFIG).is_file():
        if settings.config:
            progress.warn("An adapter cannot store this family's image options. Set them wherever you run it.")
            return
        copy_model_files(source, folder, only=("preprocessor_config.json", "processor_config.json"))
    _update(folder / "config.json", settings.config)
    _update(folder / "preprocessor_config.json", settings.image_processor)
    # Since transformers 5 the image processor's config may stand inside the processor's, and then wins.
    _update(folder / "processor_config.json", settings.image_processor, section="image_processor")


def _update(path: Path, changes: dict[str, Any], section: str | None = None) -> None:
    """Applies `changes` to a JSON file, or to the object under the key `section`, if that exists."""
    if not changes or not path.is_file():
        return
    content = read_json(path)
    target = content.get(section) if section else content
    if isinstance(target, dict):
        target.update(changes)
        write_json(path, content)
