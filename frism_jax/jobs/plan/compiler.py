"""Compiles for a TPU slice that is not there, and reads the result."""

import collections
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple
from unittest import mock

import jax

from frism_jax.parallel.chips import Topology

_NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
"""Without these the library asks a cloud's metadata server about the machine."""
_COLLECTIVE = re.compile(
    r"= (?P<type>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?P<part>-done)?\("
)
_CALLED = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")


class Compiled(NamedTuple):
    scratch: int
    """Bytes a device beyond the arguments: temporaries, results and the program itself."""
    results: int
    collectives: dict[str, dict[str, int]]


def can_compile(topology: Topology) -> bool:
    return topology.chip.platform == "tpu" and importlib.util.find_spec("libtpu") is not None


def absent_devices(topology: Topology) -> list[Any]:
    from jax.experimental.topologies import get_topology_desc

    with mock.patch.dict(os.environ, _NO_CLOUD | dict(os.environ)):
        if topology.devices == 1:  # The library describes only whole hosts.
            return get_topology_desc(f"{topology.name}:2x2", "tpu").devices[:1]
        return get_topology_desc(str(topology), "tpu").devices


def compile_program(lowered: Any) -> Compiled | None:
    """None if the compiler finds that the program cannot fit."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    memory = compiled.memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    scratch = memory.temp_size_in_bytes + new + memory.generated_code_size_in_bytes
    return Compiled(scratch, memory.output_size_in_bytes, count_collectives(compiled.as_text()))


def count_collectives(hlo: str) -> dict[str, dict[str, int]]:
    """By kind: how many run, with each loop's body counted once a turn, and the bytes that a device ends up with."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}$", hlo, re.MULTILINE | re.DOTALL))
    found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def visit(name: str, times: int) -> None:
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                arrays = _ARRAY.findall(match["type"])
                size = sum(int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays)
                found[match["kind"]].update(count=times, bytes=times * size // 8)
            for called in _CALLED.findall(line):
                visit(called, times * _turns(line, bodies))

    visit(re.findall(r"^ENTRY %?([\w.-]+)", hlo, re.MULTILINE)[0], 1)
    return {kind: dict(found[kind]) for kind in sorted(found)}


def _turns(line: str, bodies: dict[str, str]) -> int:
    """Our loops count from zero up to a constant, which stands in the condition if it is not noted on the loop."""
    if noted := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(noted[1])
    condition = re.search(r"\bcondition=%?([\w.-]+)", line)
    return max(map(int, re.findall(r"constant\((\d+)\)", bodies[condition[1]])), default=1) if condition else 1
