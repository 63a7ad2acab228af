"""`sliceway lora`"""

import json as json_format
from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter, validators

from orchestrator.cli.flags import Switch
from orchestrator.cli.remote import Admin, Remote
from orchestrator.cli.status_view import describe_adapter
from sliceway import Client
from sliceway.connection import LOAD_TIMEOUT_S

lora = App(name="lora", help="Load, unload and list the LoRA adapters of a running server.")


@lora.command
def load(
    name: str,
    path: str,
    /,
    *,
    replace: Switch = False,
    timeout: Annotated[float, Parameter(validator=validators.Number(gt=0))] = LOAD_TIMEOUT_S,
    admin: Admin | None = None,
) -> None:
    """Load an adapter. It lasts until it is unloaded, or the server stops.

    Parameters
    ----------
    name
        What requests will call it.
    path
        A folder on the controller's host, a hub name or a URL.
    replace
        Take the name from an adapter that has it. Running requests finish with the old one.
    timeout
        Seconds to wait.
    """
    with Client(**(admin or Admin()).keywords()) as client:
        print(describe_adapter(client.load_adapter(name, path, replace=replace, timeout=timeout)))


@lora.command
def unload(name: str, /, *, admin: Admin | None = None) -> None:
    """Unload an adapter. Running requests finish with it."""
    with Client(**(admin or Admin()).keywords()) as client:
        client.unload_adapter(name)


@lora.command(name="list")
def list_adapters(*, json: Switch = False, remote: Remote | None = None) -> None:
    """List the adapters. Like `status`, this takes an API key.

    Parameters
    ----------
    json
        Print JSON.
    """
    with Client(**(remote or Remote()).keywords()) as client:
        adapters = client.status().adapters
    if json:
        print(json_format.dumps([asdict(adapter) for adapter in adapters], indent=2))
    else:
        for adapter in adapters:
            print(describe_adapter(adapter))
