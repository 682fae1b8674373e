"""The schema of `orbax/manifest.json`. This module imports pydantic, so import it only to read a manifest."""

from pathlib import Path
from typing import Annotated, Self

import pydantic

from conversion import storage
from conversion.errors import InputError, first_line
from conversion.files import read_json
from conversion.record import ORBAX_VERSION, check_version
from conversion.tensors import DTYPES, TensorSpec

_Count = Annotated[int, pydantic.Field(strict=True, ge=0)]


class TensorEntry(pydantic.BaseModel):
    """An original tensor's shape and dtype, and the fields of its `conversion.orbax_writer.OrbaxLocation`."""

    part: str
    path: str
    axes: tuple[_Count, ...] | None
    ones: _Count
    shape: tuple[_Count, ...]
    dtype: str

    @pydantic.model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.dtype not in DTYPES:
            raise ValueError("the dtype is unknown")
        if self.ones > len(self.shape):
            raise ValueError("the shape has too few axes")
        if self.axes and sorted(self.axes) != list(range(len(self.shape) - self.ones)):
            raise ValueError("the axes do not fit the shape")
        return self

    @property
    def spec(self) -> TensorSpec:
        """The shape and the dtype that the tensor had in the original file."""
        return TensorSpec(self.shape, DTYPES[self.dtype])

    @property
    def folder_names(self) -> tuple[str, str]:
        """The folder of the Orbax checkpoint, and the array's folder inside it."""
        return self.part, self.path.replace("/", ".")


class FileEntry(pydantic.BaseModel):
    """An original file, which is the bytes `start` and then the data of the named tensors."""

    start: pydantic.Base64Bytes
    tensors: list[str]


class Manifest(pydantic.BaseModel):
    """Where each original tensor is stored, and how to put the original files together again."""

    tensors: dict[str, TensorEntry]
    files: dict[str, FileEntry]

    @pydantic.model_validator(mode="after")
    def _check_names(self) -> Self:
        for file in self.files.values():
            for name in file.tensors:
                if name not in self.tensors:
                    raise ValueError(f"a file holds {name}, which is not among the tensors")
        if not all(map(storage.can_be_path, self.names_on_disk())):
            raise ValueError("a name cannot be a file's")
        return self

    def names_on_disk(self) -> list[str]:
        """Returns the name of every file that is restored, and of every folder that is read."""
        names = list(self.files)
        for entry in self.tensors.values():
            names.extend(entry.folder_names)
        return names


def read_manifest(path: Path) -> Manifest:
    """Returns a manifest, once it is known to be sound and to name nothing outside its folder."""
    content = read_json(path)
    check_version(path, content.get("format_version"), ORBAX_VERSION)
    try:
        manifest = Manifest.model_validate(content)
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is damaged ({_first_problem(error)}). Convert the model again.") from error
    for name in manifest.names_on_disk():
        if name in ("", "..") or Path(name).name != name:
            raise InputError(f"{path} names '{name}', outside its folder. Convert the model again.")
    return manifest


def _first_problem(error: pydantic.ValidationError) -> str:
    """Returns where in the manifest the first problem is, and what it is."""
    problem = error.errors()[0]
    description = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
    return first_line(ValueError(description))
