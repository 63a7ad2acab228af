"""Facts that need no server: the protocol, Python's names, the flags and the plan's JSON."""

import dataclasses
import functools
import inspect
import json
import os
import sys
import types
import typing
from pathlib import Path

from sliceway.connection import BaseClient
from tests.deploy.programs import ROOT
from tests.release import internals
from tests.release.facts import shape
from tests.support.processes import run

_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def buf(*arguments, cache):
    program = Path(sys.executable).with_name("buf")
    return run(*arguments, program=program, env={"BUF_CACHE_DIR": os.fspath(cache)}, cwd=ROOT)


def python_names(module):
    """All that a module exports, with members, parameters, defaults and types."""
    facts = {}
    for name in module.__all__:
        value = getattr(module, name)
        facts |= _class(name, value) if inspect.isclass(value) else _function(name, value)
    return facts


def _is_public(base):
    return base is not object and base is not BaseClient


def _class(name, kind):
    hints = typing.get_type_hints(kind)
    facts = {name: {"is": [base.__name__ for base in kind.__mro__ if _is_public(base)]}}
    facts |= {f"{name}.{key}": {"types": _types(hint)} for key, hint in hints.items()}
    if typing.is_typeddict(kind):
        facts[name]["requires"] = sorted(kind.__required_keys__)
        return facts
    if issubclass(kind, tuple):  # Programs unpack it.
        facts[name]["items"] = ", ".join(kind._fields)
    # Users only read the other classes, so those may gain fields anywhere.
    is_result = hints and (issubclass(kind, tuple) or dataclasses.is_dataclass(kind))
    if (name == "Tls" or not is_result) and inspect.isfunction(kind.__init__):
        facts |= _function(f"{name}.__init__", kind.__init__)
    for key, member in inspect.getmembers(kind):
        if key in hints or (key.startswith("_") and key not in _PROTOCOLS):
            continue
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            facts[f"{name}.{key}"] = {"types": _types(typing.get_type_hints(getter)["return"])}
        elif inspect.isfunction(member):
            facts |= _function(f"{name}.{key}", member)
    return facts


def _function(name, function):
    hints, facts, required = typing.get_type_hints(function), {}, []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        hint = hints.get(parameter.name, typing.Any)
        if typing.get_origin(hint) is typing.Unpack:
            (options,) = typing.get_args(hint)
            required += sorted(options.__required_keys__)
            for key, own in typing.get_type_hints(options).items():
                facts[f"{name}({key})"] = {"passed": ["by name"], "types": _types(own)}
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            passed = [] if parameter.kind is parameter.POSITIONAL_ONLY else ["by name"]
            passed += [] if parameter.kind is parameter.KEYWORD_ONLY else [f"at {position}"]
            facts[f"{name}({parameter.name})"] = own = {"passed": passed, "types": _types(hint)}
            if parameter.default is parameter.empty:
                required.append(parameter.name)
            else:
                own["default"] = parameter.default
    returns = " or ".join(_types(hints.get("return")))
    call = {"requires": required, "awaited": inspect.iscoroutinefunction(function)}
    return {name: call | {"returns": returns}} | facts


def _types(hint):
    """The alternatives of an annotation by their outer names, which hold no module's."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return sorted({name for each in arguments for name in _types(each)})
    if origin is typing.Annotated:
        return _types(arguments[0])
    if origin is typing.Literal:
        return sorted(map(repr, arguments))
    return ["None" if hint in (None, types.NoneType) else (origin or hint).__name__]


def flags(app=internals.app, command="sliceway"):
    """Each command, and each of its arguments under every name that it has."""
    names = list(app)
    facts = {command: {"has": names, "requires": []}}
    for name in names:
        if not name.startswith("-"):
            facts |= flags(app[name], f"{command} {name}")
    for argument in app.assemble_argument_collection() if app.default_command else ():
        if argument.children or not argument.parse:
            continue
        # The parser makes up --empty-NAME for lists, unless it is asked through the root.
        own = [name for name in argument.names if not name.startswith("--empty-")]
        own = own if argument.index is None else [f"<{argument.index + 1}>"]
        fact = {"types": _types(argument.hint)} | ({"names": own} if own[1:] else {})
        if argument.parameter.consume_multiple:
            fact["values at once"] = repr(argument.parameter.consume_multiple)
        if argument.required:
            facts[command]["requires"].append(own[0])
        else:
            default = argument.field_info.default
            fact["default"] = str(default) if isinstance(default, Path) else default
        facts |= {f"{command} {name}": fact for name in own}
    return facts


def plan_json(models):
    """The shape and exit code for a model that fits, and for a cache that does not."""
    facts = {}
    command = ["plan", models / "hybrid", "--tpu", "v6e:1x1", "--json"]
    # A cache of less than the context brings a warning, so that list has an item to show.
    for case, tokens in (("fits", 32), ("does not fit", 2_000_000_000)):
        done = run(*command, "--kv-cache-tokens", tokens)
        assert done.stdout, done.stderr
        facts[f"{case}: exit code"] = done.returncode
        facts |= {f"{case}: {path}": kind for path, kind in shape(json.loads(done.stdout)).items()}
    for preset in ("int8", "fp8", "int8_w8a8", "fp8_w8a8"):  # The flag is free text to the parser.
        report = json.loads(internals.call(*command, "--quantization", preset))
        facts[f"--quantization {preset}"] = report["quantization"]
    compiled = shape(dataclasses.asdict(internals.CompiledMemory()))
    return facts | {f"compiled: {path}": kind for path, kind in compiled.items()}
