"""`frism verify`: checks a model's files against their checksums, and our forward pass against transformers'."""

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
from frism_jax.jobs.in_memory import is_model
from frism_jax.recipes import VerifyRecipe, make_recipe


def verify(model: str | os.PathLike[str], images: Sequence[ImageLike] | ImageLike = (), **keys: Any) -> dict[str, Any]:
    """Runs both checks on a folder or a Hub id, and returns what `frism verify --json` prints.

    A failed check is a result and not an exception: `intact` is false if the files have changed, and `agrees` is false
    if the logits differ. A check that cannot be made gives None. If neither can be made, an `InputError` says why.

    Args:
        model: The model to check.
        images: The images of the prompt that is compared. By default a VLM is shown a generated one.
        **keys: Recipe keys, such as `prompt`, `tolerance`, `blockwise` and `files_only`.
    """
    if is_model(model):
        raise InputError(
            "verify checks a model's files, so it cannot take a loaded Model. Save it, and pass the folder."
        )
    settings = make_recipe(VerifyRecipe, keys)
    source = find(model)
    result = {"model": source.name, **_check_files(source), "agrees": None}
    has_checksums = result["intact"] is not None
    if settings.files_only:
        if not has_checksums:
            raise InputError(f"{source.name} has no checksums in {RECORD_FILE}. Leave out --files-only.")
        return result

    try:
        _require_comparable(model)
    except InputError as error:
        if not has_checksums:
            raise
        return result | {"not_compared": str(error)}

    from frism_jax.jobs.verify.comparison import compare_with_transformers  # It imports torch.

    try:
        return result | compare_with_transformers(source, images, settings)
    except InputError as error:
        # Damaged files are the likely cause of the error, and are the more useful thing to report.
        if not result["faults"]:
            raise
        return result | {"not_compared": str(error)}


def _check_files(source: Source) -> dict[str, Any]:
    """Hashes the files that the model's record lists, and returns the keys `intact`, `files` and `faults`."""
    record = read_record(source.weights_folder) if (source.weights_folder / RECORD_FILE).is_file() else {}
    if record.get("files") is None:
        return {"intact": None, "files": 0, "faults": []}
    recorded_files = integrity.recorded_files(record, source.weights_folder)
    source.fetch([glob.escape(name) for name in recorded_files])
    files = integrity.needed_files(source.weights_folder, recorded_files)
    with progress.task("Checking files", sum(entry["bytes"] for entry in files.values())) as advance:
        faults = integrity.changes_since_written(source.weights_folder, files, advance)
    return {"intact": not faults, "files": len(files), "faults": faults}


def _require_comparable(model: str | os.PathLike[str]) -> None:
    """Raises an `InputError` unless both we and transformers can run the model here."""
    storage.require_local(model, "A model that transformers is to run")
    source = locate(model)
    if not importlib.util.find_spec("torch"):
        raise InputError('Comparing with transformers needs torch. In the checkout, run: pip install ".[torch]"')

    from frism_jax.models.loading import identify  # It imports Flax, which checking the files does without.

    family, _ = identify(source)
    if family.needs_remote_code:
        raise InputError(
            f"transformers runs {source.name} only through the code in the checkpoint, which frism never runs. "
            "Verify the same model in its -hf layout."
        )
