"""`sliceway lora`"""

from typing import Annotated

from cyclopts import App, Parameter, validators

from orchestrator.cli.flags import Admin, Json, Remote, Switch, connect
from orchestrator.cli.status import describe_adapter
from orchestrator.cli.terminal import print_json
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

    Args:
        name: What requests will call it.
        path: A folder on the controller's host, a hub name or a URL.
        replace: Take the name from an adapter that has it. Running requests finish with the old
            one.
        timeout: Seconds to wait.
    """
    with connect(admin) as client:
        print(describe_adapter(client.load_adapter(name, path, replace=replace, timeout=timeout)))


@lora.command
def unload(name: str, /, *, admin: Admin | None = None) -> None:
    """Unload an adapter. Running requests finish with it."""
    with connect(admin) as client:
        client.unload_adapter(name)


@lora.command(name="list")
def list_adapters(*, json: Json = False, remote: Remote | None = None) -> None:
    """List the adapters. Like `status`, this takes an API key."""
    with connect(remote) as client:
        adapters = client.status().adapters
    if json:
        print_json(adapters)
    else:
        for adapter in adapters:
            print(describe_adapter(adapter))
