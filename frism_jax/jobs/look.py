"""`frism look`: a picture of where each of several questions changes an iGVLM model's features of one image."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from conversion.errors import InputError
from conversion.output import REPORT_FILE, Output
from conversion.record import write_record
from conversion.source import locate
from frism_jax import progress
from frism_jax.api import load
from frism_jax.data.example import Example, check_images
from frism_jax.data.images import ImageLike, Picture, as_pictures
from frism_jax.inference.image_features import prepare_image
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.igvlm.initialization import change_maps
from frism_jax.models.model import Model
from frism_jax.processing.chat import Chat
from frism_jax.recipes import ImageOptions
from frism_jax.report.page import Figure
from frism_jax.report.training import look_page

PICTURE_FILE = "changes.png"
_MOST_QUESTIONS = 12
_ONE_VIEW = ImageOptions(max_pixels=512**2, split_images=False)


def look(
    model: str | os.PathLike[str],
    image: ImageLike,
    prompts: Sequence[str],
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the picture and a page to `out`, and returns what `frism look --json` prints."""
    if isinstance(prompts, str) or not 2 <= len(prompts) <= _MOST_QUESTIONS:
        raise InputError(f"Give 2 to {_MOST_QUESTIONS} questions to compare, each with its own --prompt.")
    source, pictures = locate(model), as_pictures([image])
    StoredAdapter(source)
    examples = [Example(prompt, pictures, origin=f"Prompt {n}") for n, prompt in enumerate(prompts, 1)]
    check_images(examples[:1])
    output = Output(out, [source.home, *(p.content for p in pictures if not isinstance(p.content, bytes))], overwrite)
    with progress.kept_warnings() as warnings, output.writing() as folder:
        loaded = load(source.pinned)
        assert loaded.guide
        chat = Chat(source, loaded.family, loaded.config)
        for example in examples:
            chat.check(example)
        loaded.guide.warn_of_long(examples)
        figure, maps = changes_figure(loaded, chat, pictures[0], prompts)
        sizes = maps.mean(axis=(2, 3)).T.tolist()
        result: dict[str, Any] = {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
        result["questions"] = [
            {"question": prompt, "change": whole, "own_change": own}
            for prompt, (whole, own) in zip(prompts, sizes, strict=True)
        ]
        (folder / PICTURE_FILE).write_bytes(figure.png)
        (folder / REPORT_FILE).write_text(look_page(result, figure, warnings), encoding="utf-8")
        write_record(folder, "look", inputs={"model": source.pinned}, result=result)
    return result


def changes_figure(
    model: Model, chat: Chat, picture: Picture, questions: Sequence[str]
) -> tuple[Figure, Float[np.ndarray, "2 questions rows columns"]]:
    from frism_jax.report import plots

    assert model.guide
    view = jax.tree.map(lambda x: x[-1:], prepare_image(model, chat, picture, _ONE_VIEW)[1].pixels)
    maps = change_maps(model.module, model.params, model.guide, view, questions)
    # A tile may be cropped or padded, so it is shown as the tower sees it.
    shown = np.moveaxis(view[0], 0, -1) if isinstance(view, np.ndarray) else np.asarray(picture.open(), np.float32)
    return plots.changes((shown - shown.min()) / (np.ptp(shown) or 1), maps, questions), maps
