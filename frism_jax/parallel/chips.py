"""The accelerators that we can plan for, with their makers' published memory and peak rates."""

import dataclasses
import math
import re

from conversion.errors import InputError, suggestion

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    memory: int
    flops: float
    """Dense bfloat16 operations a second."""
    kind: str
    """A pattern for JAX's `device_kind`."""
    slices: tuple[str, ...] = ("1", "2", "4", "8", "16", "32", "64")
    """The sizes that can be had, smallest first."""


_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
CHIPS = {
    "v4": Chip("tpu", int(30.75 * _GIB), 275e12, "TPU v4$", _CUBES),
    "v5e": Chip("tpu", int(15.75 * _GIB), 197e12, "TPU v5 ?(e|lite)", _FLAT),
    "v5p": Chip("tpu", 95 * _GIB, 459e12, "TPU v5p?$", _CUBES),
    "v6e": Chip("tpu", int(31.24 * _GIB), 918e12, "TPU v6", _FLAT),
    "a100-40gb": Chip("gpu", int(39.4 * _GIB), 312e12, "A100.*40GB"),
    "a100-80gb": Chip("gpu", int(79.1 * _GIB), 312e12, "A100.*80GB"),
    "l40s": Chip("gpu", int(44.4 * _GIB), 362e12, "L40S"),
    "h100": Chip("gpu", int(79.1 * _GIB), 989e12, "H100 80GB"),
    "h200": Chip("gpu", int(139.7 * _GIB), 989e12, "H200$"),
}
"""Memory is what a program can address, which is a little under the nominal size."""
_BY_SIZE = {"40gb": "a100-40gb", "48gb": "l40s", "80gb": "a100-80gb", "a100": "a100-80gb"}


@dataclasses.dataclass(frozen=True)
class Topology:
    name: str
    size: str

    def __str__(self) -> str:
        return f"{self.name}:{self.size}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def devices(self) -> int:
        return math.prod(map(int, self.size.split("x")))


def parse_topology(text: str) -> Topology:
    """`v5p:2x2x2`, `h100:8` or `80gb`. A TPU slice may also go by its name in Google Cloud, such as `v5p-16`."""
    name, _, size = text.strip().lower().replace("v5litepod", "v5e").partition(":")
    if not size and (cloud := re.fullmatch(r"(v\w+)-(\d+)", name)) and cloud[1] in CHIPS:
        name, cores = cloud[1], 2 if cloud[1] in ("v4", "v5p") else 1
        size = next((s for s in CHIPS[name].slices if Topology(name, s).devices * cores == int(cloud[2])), cloud[2])
    name = _BY_SIZE.get(name, name)
    if name not in CHIPS:
        near = suggestion(name, [*CHIPS, *_BY_SIZE])
        raise InputError(f"Unknown chip '{name}' in --topology, which is written like v5p:2x2x2 or h100:8. {near}")
    chip = CHIPS[name]
    size = size or chip.slices[0]
    if size not in chip.slices and not (chip.platform == "gpu" and re.fullmatch(r"[1-9]\d{0,3}", size)):
        raise InputError(f"There is no {name} of the size '{size}'. Choose from: {', '.join(chip.slices)}.")
    return Topology(name, size)


def peak_flops(device_kind: str) -> float | None:
    return next((chip.flops for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)
