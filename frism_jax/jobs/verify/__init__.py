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
    record = read_record(source.home) if (source.home / RECORD_FILE).is_file() else {}
    if record.get("files") is None:
        return {"intact": None, "files": 0, "faults": []}
    files = integrity.recorded_files(record, source.home)
    source.fetch([*map(glob.escape, files)])
    files = integrity.needed_files(source.home, files)
    with progress.task("Checking files", sum(entry["bytes"] for entry in files.values())) as advance:
        faults = integrity.faults(source.home, files, advance)
    return {"intact": not faults, "files": len(files), "faults": faults}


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
