"""Compiles a stage's programs for a TPU that is not here, and reads the optimized HLO.

The compiler runs in a process of its own, because libtpu can be set up once in a process.
"""

import importlib.util
import json
import math
import os
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import pytest

from orchestrator.config.settings import Settings
from orchestrator.planning.compiling import COMPILER_ENVIRONMENT
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from workers.messages.startup import CompileJob, HostFacts

needs_compiler = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"
)

_INSTRUCTION = re.compile(r"  (ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](?:\{[^}]*?(?:S\((\d+)\)[^}]*)?\})?")
_COLLECTIVE = re.compile(r"(ragged-)?all-|reduce-scatter|collective-")
# These only name arrays that are already there.
_VIEWS = {"parameter", "tuple", "get-tuple-element", "bitcast", "while", "opt-barrier"}
_NUMBERS = ("bf16", "f32", "s8", "f8e4m3fn")  # The types of weights, keys and values.


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    space: int  # 0 is HBM, 1 the core's vector memory and 5 the host's memory.

    @property
    def size(self):
        return math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Array]
    rest: str  # The operands and attributes.
    computation: str
    is_root: bool

    def attribute(self, name):
        found = re.search(rf'\b{name}=[%"]?([\w.-]+)', self.rest)
        return found and found[1]


@dataclass
class Program:
    """One device's program. The sizes are in bytes."""

    text: str
    arguments: int
    donated: int
    temporaries: int

    @cached_property
    def instructions(self):
        found, computation = [], None
        for line in self.text.splitlines():
            if header := re.match(r"(ENTRY)|%(\S+) \(", line):
                computation = header[1] or header[2]
            elif match := _INSTRUCTION.match(line):
                root, name, result, opcode, rest = match.groups()
                arrays = [
                    Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))), int(space or 0))
                    for dtype, sizes, space in _ARRAY.findall(result)
                ]
                found.append(Instruction(name, opcode, arrays, rest, computation, bool(root)))
        return found

    def root(self, computation="ENTRY"):
        return next(i for i in self.instructions if i.is_root and i.computation == computation)

    def within(self, computation):
        """Its instructions, and those of all that it calls."""
        for instruction in self.instructions:
            if instruction.computation == computation:
                yield instruction
                if called := instruction.attribute("(?:calls|body|to_apply)"):
                    yield from self.within(called)

    @property
    def unfused(self):
        """The instructions whose results are stored. Inside a fusion they only pass through."""
        fused = {i.attribute("calls") for i in self.instructions if i.opcode == "fusion"}
        return [i for i in self.instructions if i.computation not in fused]


def collectives(instructions):
    """The opcode and the results of each. An asynchronous one counts where it is done."""
    return [
        (i.opcode.removesuffix("-done"), [(array.dtype, array.shape) for array in i.results])
        for i in instructions
        if _COLLECTIVE.match(i.opcode) and not i.opcode.endswith("-start")
    ]


def pallas_calls(instructions):
    return sum(i.attribute("custom_call_target") == "tpu_custom_call" for i in instructions)


def producers(program, sizes):
    """The instructions that store an array with one of these numbers of elements."""
    return [
        i
        for i in program.unfused
        # The results of a start include its operands; those of its done are the real ones.
        if i.opcode not in _VIEWS and not i.opcode.endswith("-start")
        if any(array.size in sizes and array.dtype in _NUMBERS for array in i.results)
    ]


def last_stage(folder, config, shape, stages=1, **flags):
    """The job for the last of `stages` stages, each on a slice of that shape."""
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(
        pipeline_parallel_size=stages,
        tensor_parallel_size=shape.devices,
        load_format="dummy",
        **flags,
    )
    host = HostFacts(0, str(shape), shape.generation.device_bytes, has_native_kernels=False)
    plans = make_plan(inspect_model(str(folder), settings), settings, "tpu", [[host]] * stages)
    return CompileJob(plans[-1], str(shape), shape.host_sizes, "auto")


def compile_programs(wanted):
    """{key: (job, a method of StagePrograms or "draft." and one, size)} -> {key: Program}"""
    command, env = [sys.executable, "-m", __name__], os.environ | COMPILER_ENVIRONMENT
    done = subprocess.run(
        command, input=pickle.dumps(wanted), env=env, capture_output=True, timeout=500
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    reports = json.loads(done.stdout.splitlines()[-1])
    return {key: Program(*report) for key, report in zip(wanted, reports, strict=True)}


def _report(job, method, size):
    from workers.runtime.ahead_of_time import stage_for

    compiled = attrgetter(method if "." in method else f"programs.{method}")(stage_for(job))(size)
    compiled = compiled.compile()
    used = compiled.memory_analysis()
    sizes = used.argument_size_in_bytes, used.alias_size_in_bytes, used.temp_size_in_bytes
    return compiled.as_text(), *sizes


if __name__ == "__main__":
    print(json.dumps([_report(*each) for each in pickle.load(sys.stdin.buffer).values()]))
