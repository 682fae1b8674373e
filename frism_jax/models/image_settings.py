"""Stores the image options that a model was calibrated or trained with in its processor's config."""

from pathlib import Path
from typing import Any

from conversion.files import read_json, write_json
from conversion.source import Source
from frism_jax.models.chat import load_processor
from frism_jax.models.loading import identify
from frism_jax.recipes import ImageOptions


def store_image_options(folder: Path, source: Source, options: ImageOptions) -> None:
    """Edits the files in `folder`, which were copied from `source`, so that `options` become the model's defaults."""
    if options.image_options == ImageOptions():
        return
    family, config = identify(source)
    if not family.vision or not family.vision.stored_options:
        return
    image_processor = load_processor(source, family, config).image_processor
    settings = family.vision.stored_options(config, image_processor, options)
    _update(folder / "config.json", settings.config)
    _update(folder / "preprocessor_config.json", settings.image_processor)
    # Since transformers 5 the image processor's config may stand inside the processor's, and then wins.
    _update(folder / "processor_config.json", settings.image_processor, section="image_processor")


def _update(path: Path, changes: dict[str, Any], section: str | None = None) -> None:
    if not changes or not path.is_file():
        return
    content = read_json(path)
    target = content.get(section) if section else content
    if isinstance(target, dict):
        target.update(changes)
        write_json(path, content)
