"""The flags with which a command reaches a running server."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from cyclopts import Group, Parameter

from sliceway import Tls
from sliceway.connection import DEFAULT_ADDRESS

_GROUP = Group("Connection")


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True, kw_only=True)
class Address:
    server: str | None = None
    """HOST:PORT of a server's gRPC port, or several joined by commas. Default: 127.0.0.1:9000."""
    tls: Annotated[bool, Parameter(negative=())] = False
    """Use TLS, and trust the public authorities. The next three imply it."""
    tls_ca: str | None = None
    """Trust the authorities in this PEM file instead."""
    tls_cert: str | None = None
    """Our own certificate, for mutual TLS."""
    tls_key: str | None = None
    """Its private key. Default: the key is in the same file."""

    def keywords(self) -> dict[str, Any]:
        """For either client."""
        files = self.tls_ca, self.tls_cert, self.tls_key
        tls = Tls(*files) if any(file is not None for file in files) else self.tls
        return {"address": DEFAULT_ADDRESS if self.server is None else self.server, "tls": tls}


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True, kw_only=True)
class Remote(Address):
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = field(
        default=None, repr=False
    )
    """Default: SLICEWAY_API_KEY."""

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"api_key": self.api_key}


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True, kw_only=True)
class Admin(Address):
    admin_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = field(
        default=None, repr=False
    )
    """Default: SLICEWAY_ADMIN_KEY."""

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"admin_key": self.admin_key}
