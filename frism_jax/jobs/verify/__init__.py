"""`frism verify`: is a folder as it was written, and does our forward pass on it agree with transformers'?"""

import glob
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from conversion import integrity, storage
from conversion.errors import InputError
from conversion.record import RECORD_FILE, read_record
from conversion.source import Source, find, locate
from frism_jax import progress
from frism_jax.data.images import ImageLike
from frism_jax.recipes import VerifyRecipe, make_recipe


def verify(model: str | os.PathLike[str], images: Sequence[ImageLike] | ImageLike = (), **keys: Any) -> dict[str, Any]:
    """Returns what `frism verify --json` prints. A fault is a finding: `intact` or `agrees` is false.

    A check that cannot be made gives None. If neither can, the reason is raised as an `InputError`.
    """
    settings, source = make_recipe(VerifyRecipe, keys), find(model)
    result = {"model": source.name, **_against_record(source), "agrees": None}
    if settings.files_only:
        if result["intact"] is None:
            raise InputError(f"{source.name} has no checksums in {RECORD_FILE}. Leave out --files-only.")
        return result
    try:
        _check_comparable(model)
    except InputError as error:
        if result["intact"] is None:
            raise
        return result | {"not_compared": str(error)}
    from frism_jax.jobs.verify.logits import compare

    try:
        return result | compare(source, images, settings)
    except InputError as error:
        if not result["faults"]:
            raise
        return result | {"not_compared": str(error)}


def _against_record(source: Source) -> dict[str, Any]:
    files = read_record(source.home).get("files") if (source.home / RECORD_FILE).is_file() else None
    if files is None:
        return {"intact": None, "files": 0, "faults": []}
    if not isinstance(files, dict) or not all(map(_is_entry, files, files.values())):
        raise InputError(f"The list of files in {source.home / RECORD_FILE} is damaged. Restore the file.")
    source.fetch([*map(glob.escape, files)])
    with progress.task("Checking files", sum(own["bytes"] for own in files.values())) as advance:
        faults = integrity.faults(source.home, files, advance)
    return {"intact": not faults, "files": len(files), "faults": faults}


def _is_entry(name: str, entry: Any) -> bool:
    is_inside = not {"", ".."} & set(name.replace("\\", "/").split("/")) and "\0" not in name
    return is_inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int) and "xxh3_128" in entry


def _check_comparable(model: str | os.PathLike[str]) -> None:
    storage.require_local(model, "A model that transformers is to run")
    source = locate(model)
    if not importlib.util.find_spec("torch"):
        raise InputError('Comparing with transformers needs torch. In the checkout, run: pip install ".[torch]"')
    from frism_jax.models.loading import identify

    if identify(source)[0].remote:
        raise InputError(
            f"transformers runs {source.name} only through the checkpoint's own code, which frism never runs. "
            "Verify the same model in its -hf layout."
        )
