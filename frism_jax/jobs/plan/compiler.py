"""Compiles programs for a TPU slice that is not attached, and reads their memory use and collectives."""

import collections
import importlib.util
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax

from frism_jax.parallel.chips import Topology

_OFFLINE_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
"""Without these variables, libtpu asks a cloud's metadata server about the machine."""

# Patterns in the text of an optimised HLO module.
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?(?P<name>[\w.-]+) [^\n]*\{\n(?P<body>.*?)^\}$", re.MULTILINE | re.DOTALL)
_ENTRY_NAME = re.compile(r"^ENTRY %?([\w.-]+)", re.MULTILINE)
_COLLECTIVE = re.compile(
    r"= (?P<type>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
"""An asynchronous collective is matched at its `-done` instruction, whose type is that of the result alone."""
_CALLED_NAME = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_ARRAY_TYPE = re.compile(r"\b[a-z]+(?P<bits>\d*)\w*\[(?P<dimensions>[\d,]*)\]")
_KNOWN_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_LOOP_CONDITION_NAME = re.compile(r"\bcondition=%?([\w.-]+)")
_INTEGER_CONSTANT = re.compile(r"constant\((\d+)\)")
_BITS_PER_BYTE = 8


class CompiledProgram(NamedTuple):
    """What the compiler reports of a program. Sizes are per device."""

    scratch_bytes: int
    """All that it needs beyond its arguments: temporaries, results and the code itself."""
    result_bytes: int
    collectives: dict[str, dict[str, int]]
    """What `count_collectives` returns for it."""


def can_compile(topology: Topology) -> bool:
    """Returns whether the topology's compiler is installed. Only the TPU's can work without the hardware."""
    return topology.chip.platform == "tpu" and importlib.util.find_spec("libtpu") is not None


def compile_only_devices(topology: Topology) -> list[Any]:
    """Returns the devices of a TPU slice, for which programs can be compiled but not run."""
    from jax.experimental.topologies import get_topology_desc

    with mock.patch.dict(os.environ, _OFFLINE_TPU_ENVIRONMENT | dict(os.environ)):
        if topology.devices == 1:  # libtpu describes only whole hosts.
            return get_topology_desc(f"{topology.name}:2x2", "tpu").devices[:1]
        return get_topology_desc(str(topology), "tpu").devices


def compile_program(lowered: Any) -> CompiledProgram | None:
    """Compiles a lowered program, and returns None if the compiler finds that it does not fit in memory."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    memory = compiled.memory_analysis()
    undonated_result_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return CompiledProgram(
        scratch_bytes=memory.temp_size_in_bytes + undonated_result_bytes + memory.generated_code_size_in_bytes,
        result_bytes=memory.output_size_in_bytes,
        collectives=count_collectives(compiled.as_text()),
    )


def count_collectives(hlo: str) -> dict[str, dict[str, int]]:
    """Returns, for each kind of collective in an HLO module, its `count` and the `bytes` of a device's results.

    A collective inside a loop counts once for each iteration.
    """
    bodies = {match["name"]: match["body"] for match in _COMPUTATION.finditer(hlo)}
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def visit(computation: str, executions: int) -> None:
        for instruction in bodies[computation].splitlines():
            collective = _COLLECTIVE.search(instruction)
            if collective:
                result_bytes = executions * _bits_of_type(collective["type"]) // _BITS_PER_BYTE
                totals[collective["kind"]].update(count=executions, bytes=result_bytes)
            for called in _CALLED_NAME.findall(instruction):
                visit(called, executions * _trip_count(instruction, bodies))

    visit(_ENTRY_NAME.findall(hlo)[0], 1)
    return {kind: dict(totals[kind]) for kind in sorted(totals)}


def _bits_of_type(hlo_type: str) -> int:
    """Returns the size of a type such as `bf16[8,8]` or `(f32[], f32[3])`. A `pred` takes a byte."""
    bits = 0
    for array in _ARRAY_TYPE.finditer(hlo_type):
        dimensions = [int(size) for size in array["dimensions"].split(",") if size]
        bits += int(array["bits"] or _BITS_PER_BYTE) * math.prod(dimensions)
    return bits


def _trip_count(instruction: str, bodies: Mapping[str, str]) -> int:
    """Returns the number of iterations of a `while` instruction, or 1 for any other instruction.

    Our loops count from zero up to a constant. If XLA has not noted it on the loop, it is read from the condition.
    """
    noted = _KNOWN_TRIP_COUNT.search(instruction)
    if noted:
        return int(noted[1])
    condition = _LOOP_CONDITION_NAME.search(instruction)
    if not condition:
        return 1
    return max(map(int, _INTEGER_CONSTANT.findall(bodies[condition[1]])), default=1)
