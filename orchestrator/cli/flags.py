"""The flags that several commands share."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from cyclopts import Group, Parameter

from orchestrator.config.settings import Key, Settings
from sliceway import Client, Tls
from sliceway.connection import DEFAULT_ADDRESS

_SERVER = Group("Server")
_CONNECTION = Group("Connection")

Switch = Annotated[bool, Parameter(negative=())]
Json = Annotated[Switch, Parameter(help="Print JSON.")]
ServeFlags = Annotated[Settings | None, Parameter(group=_SERVER)]
ConfigFile = Annotated[
    str | None,
    Parameter(group=_SERVER, help="A YAML file of the server's flags. The command line wins."),
]


@Parameter(name="*", group=_CONNECTION)
@dataclass(frozen=True, kw_only=True)
class Address:
    server: str | None = None
    """HOST:PORT of a server's gRPC port, or several joined by commas. Default: 127.0.0.1:9000."""
    tls: Switch = False
    """Use TLS, and trust the public authorities. The next three imply it."""
    tls_ca: str | None = None
    """Trust the authorities in this PEM file instead."""
    tls_cert: str | None = None
    """Our own certificate, for mutual TLS."""
    tls_key: str | None = None
    """Its private key. Default: the key is in the same file."""

    def keywords(self) -> dict[str, Any]:
        """The arguments of `Client` or `AsyncClient`."""
        files = self.tls_ca, self.tls_cert, self.tls_key
        tls = Tls(*files) if any(file is not None for file in files) else self.tls
        return {"address": DEFAULT_ADDRESS if self.server is None else self.server, "tls": tls}


@Parameter(name="*", group=_CONNECTION)
@dataclass(frozen=True, kw_only=True)
class Remote(Address):
    api_key: Key = field(default=None, repr=False)
    """Default: SLICEWAY_API_KEY."""

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"api_key": self.api_key}


@Parameter(name="*", group=_CONNECTION)
@dataclass(frozen=True, kw_only=True)
class Admin(Address):
    admin_key: Key = field(default=None, repr=False)
    """Default: SLICEWAY_ADMIN_KEY."""

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"admin_key": self.admin_key}


def connect(flags: Address | None) -> Client:
    return Client(**(flags or Address()).keywords())
