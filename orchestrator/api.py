"""Starts a server from Python, which is how it can be given weights that are in no files."""

import json
import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec
from ray import cloudpickle

from _sliceway import hidden_modules
from orchestrator.cli.serving import serve_until_stopped
from orchestrator.config.settings import Settings, UsageError
from workers.errors import ServingError
from workers.messages.startup import WeightsFactory

__all__ = ["ServingError", "UsageError", "serve"]

_LARGEST_FACTORY = 16 << 20

for _message in hidden_modules():
    warnings.warn(_message, stacklevel=2)


def serve(model: str, *, weights: WeightsFactory | None = None, **flags: Any) -> None:
    """Does what `sliceway serve` does, until SIGINT or SIGTERM. Flags have underscores here.

    `model` gives the config and the tokenizer. `weights` is called on each host, and again on any
    that replaces one. It returns (name, tensor) pairs in any order, from NumPy, JAX or torch. If it
    has a parameter `wanted`, that gets a function which says whether this host needs a name.

    `lora_modules` may be a dict of paths by name, and `speculative_config` a dict.
    """
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("serve() must run on the main thread, because signals stop it")
    settings = _settings(flags)
    if weights is not None:
        _check_factory(weights, settings)
    serve_until_stopped(str(model), settings, weights)


def _settings(flags: dict[str, Any]) -> Settings:
    if unknown := sorted(flags.keys() - {field.name for field in fields(Settings)}):
        raise UsageError(f"serve() has no setting {', '.join(unknown)}")
    if isinstance(key := flags.get("api_key"), str):
        flags = flags | {"api_key": (key,)}
    if isinstance(config := flags.get("speculative_config"), Mapping):
        flags = flags | {"speculative_config": _as_json("speculative_config", config)}
    if "lora_modules" in flags:
        flags = flags | {"lora_modules": _lora_entries(flags["lora_modules"])}
    try:
        return msgspec.convert(flags, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"serve(): {error}") from None


def _lora_entries(given: Any) -> Any:
    if isinstance(given, Mapping):
        given = [{"name": name, "path": path} for name, path in given.items()]
    if not isinstance(given, list | tuple):
        return (given,) if isinstance(given, str) else given
    return [_as_json("lora_modules", e) if isinstance(e, Mapping) else e for e in given]


def _as_json(setting: str, value: Mapping[Any, Any]) -> str:
    try:
        return json.dumps(dict(value), default=os.fspath)
    except (TypeError, ValueError) as error:
        raise UsageError(f"serve(): {setting} must hold only plain values: {error}") from None


def _check_factory(weights: WeightsFactory, settings: Settings) -> None:
    if not callable(weights):
        raise UsageError(
            f"`weights` must be a function that returns the tensors, not {type(weights).__name__}: "
            "each host goes through them on its own"
        )
    if settings.load_format != "auto":
        raise UsageError(f"`weights` cannot go with load_format={settings.load_format!r}")
    try:
        size = len(cloudpickle.dumps(weights))
    except Exception as error:  # An object's own pickling may raise anything.
        raise UsageError(f"`weights` cannot be sent to the hosts: {error}") from error
    if size > _LARGEST_FACTORY:
        raise UsageError(
            f"`weights` holds {size >> 20} MiB, which every host would be sent and keep. Load the "
            "tensors inside the function."
        )
