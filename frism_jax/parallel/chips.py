"""The accelerators that `frism plan` knows, with their makers' published memory and peak speed."""

import dataclasses
import math
import re

from conversion.errors import InputError, suggestion

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One model of TPU or GPU."""

    platform: str
    """JAX's name for the platform: "tpu" or "gpu"."""
    memory: int
    """The bytes that a program can address, which is a little under the nominal size."""
    flops: float
    """The peak number of dense bfloat16 operations per second."""
    kind: str
    """A regular expression that finds this chip in JAX's `device_kind`."""
    slices: tuple[str, ...] = ("1", "2", "4", "8", "16", "32", "64")
    """The usual sizes, smallest first. They are shapes of a slice for a TPU, and numbers of devices for a GPU."""


_2D_SLICES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_3D_SLICES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
CHIPS = {
    "v4": Chip("tpu", int(30.75 * _GIB), 275e12, "TPU v4$", _3D_SLICES),
    "v5e": Chip("tpu", int(15.75 * _GIB), 197e12, "TPU v5 ?(e|lite)", _2D_SLICES),
    "v5p": Chip("tpu", 95 * _GIB, 459e12, "TPU v5p?$", _3D_SLICES),
    "v6e": Chip("tpu", int(31.24 * _GIB), 918e12, "TPU v6", _2D_SLICES),
    "a100-40gb": Chip("gpu", int(39.4 * _GIB), 312e12, "A100.*40GB"),
    "a100-80gb": Chip("gpu", int(79.1 * _GIB), 312e12, "A100.*80GB"),
    "l40s": Chip("gpu", int(44.4 * _GIB), 362e12, "L40S"),
    "h100": Chip("gpu", int(79.1 * _GIB), 989e12, "H100 80GB"),
    "h200": Chip("gpu", int(139.7 * _GIB), 989e12, "H200$"),
}
_ALIASES = {"40gb": "a100-40gb", "48gb": "l40s", "80gb": "a100-80gb", "a100": "a100-80gb"}
_TWO_CORE_CHIPS = ("v4", "v5p")


@dataclasses.dataclass(frozen=True)
class Topology:
    """A number of chips of one model, such as `v5p:2x2x2` or `h100:8`."""

    name: str
    """A key of `CHIPS`."""
    size: str
    """The shape of a TPU slice, or the number of GPUs."""

    def __str__(self) -> str:
        return f"{self.name}:{self.size}"

    @property
    def chip(self) -> Chip:
        """The specification of each chip."""
        return CHIPS[self.name]

    @property
    def devices(self) -> int:
        """The number of chips."""
        return math.prod(map(int, self.size.split("x")))


def parse_topology(text: str) -> Topology:
    """Parses `v5p:2x2x2`, `h100:8`, `80gb`, or Google Cloud's name for a TPU slice, such as `v5p-16`.

    Without a size the smallest one is meant.
    """
    name, _, size = text.strip().lower().replace("v5litepod", "v5e").partition(":")
    cloud_name = re.fullmatch(r"(?P<chip>v\w+)-(?P<cores>\d+)", name)
    if cloud_name and not size and cloud_name["chip"] in CHIPS:
        name = cloud_name["chip"]
        size = _slice_with_cores(name, int(cloud_name["cores"])) or cloud_name["cores"]
    name = _ALIASES.get(name, name)
    if name not in CHIPS:
        hint = suggestion(name, [*CHIPS, *_ALIASES])
        raise InputError(f"Unknown chip '{name}' in --topology, which is written like v5p:2x2x2 or h100:8. {hint}")
    chip = CHIPS[name]
    size = size or chip.slices[0]
    is_gpu_count = chip.platform == "gpu" and re.fullmatch(r"[1-9]\d{0,3}", size)
    if size not in chip.slices and not is_gpu_count:
        raise InputError(f"There is no {name} of the size '{size}'. Choose from: {', '.join(chip.slices)}.")
    return Topology(name, size)


def _slice_with_cores(name: str, cores: int) -> str | None:
    """Returns the shape of the TPU slice that has this many TensorCores, which is what Google Cloud's names count."""
    cores_per_chip = 2 if name in _TWO_CORE_CHIPS else 1
    return next((size for size in CHIPS[name].slices if Topology(name, size).devices * cores_per_chip == cores), None)


def peak_flops(device_kind: str) -> float | None:
    """Returns the peak bfloat16 operations per second for JAX's `device_kind`, or None if the chip is unknown."""
    return next((chip.flops for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)
