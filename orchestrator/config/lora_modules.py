"""The entries of --lora-modules, and what an adapter may be called."""

import re
from collections.abc import Sequence

import msgspec

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/-]{0,127}")
_LONGEST_PATH = 4096


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # vLLM has it. Here there is only one base model.


def check_entry(name: str, path: str) -> None:
    """Raises `ValueError` for a bad name or path. It quotes no URL, which may hold credentials."""
    if "://" in name:
        raise ValueError("an adapter's name cannot be a URL; give a name, and then the path")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:140]!r} cannot name an adapter: use up to 128 letters, digits or _.:/-, "
            "beginning with a letter or a digit"
        )
    if not (0 < len(path) <= _LONGEST_PATH and path.isprintable()):
        raise ValueError(
            f"the adapter {name!r} needs a path of 1 to {_LONGEST_PATH} printable characters: a "
            "folder, a hub name or a URL"
        )


def parse_lora_modules(entries: Sequence[str]) -> dict[str, str]:
    """The adapters' paths by name. Raises `ValueError`."""
    paths: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        name, path = _split(number, entry)
        check_entry(name, path)
        if name in paths:
            raise ValueError(f"the name {name!r} is given twice")
        paths[name] = path
    return paths


def _split(number: int, entry: str) -> tuple[str, str]:
    if entry.lstrip().startswith("{"):
        try:
            given = msgspec.json.decode(entry.encode(errors="replace"), type=_Entry)
        except msgspec.DecodeError as error:
            raise ValueError(f'entry {number} is not JSON of "name" and "path": {error}') from None
        return given.name, given.path
    name, equals, path = entry.partition("=")
    if not equals or "://" in name:
        raise ValueError(f"entry {number} has no name; write NAME=PATH")
    return name, path
