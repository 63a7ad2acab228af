"""A client's API keys and TLS files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import grpc

from sliceway.errors import invalid

API_KEY_VARIABLE = "SLICEWAY_API_KEY"
ADMIN_KEY_VARIABLE = "SLICEWAY_ADMIN_KEY"

Metadata = tuple[tuple[str, str], ...]
File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """Files in PEM format. Without `ca_file`, the usual public authorities are trusted."""

    ca_file: File | None = None
    cert_file: File | None = None  # The client's own, for mutual TLS.
    key_file: File | None = None  # Default: the key is in `cert_file`.
    server_name: str | None = None  # Default: the host in the address.

    def credentials(self) -> grpc.ChannelCredentials:
        if self.key_file is not None and self.cert_file is None:
            raise invalid("a TLS key needs its certificate too")
        files = self.ca_file, self.key_file or self.cert_file, self.cert_file
        return grpc.ssl_channel_credentials(*(None if f is None else _read(f) for f in files))


def is_api_key(text: str) -> bool:
    """Whether the key can travel in a header."""
    return bool(re.fullmatch(r"[!-~]+", text))


def key_metadata(given: str | None, admin: bool = False) -> Metadata:
    variable, kind = (ADMIN_KEY_VARIABLE, "admin") if admin else (API_KEY_VARIABLE, "API")
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if key and not is_api_key(key):
        raise invalid(f"the {kind} key must be printable ASCII, without spaces")
    return (("authorization", f"Bearer {key}"),) if key else ()


def _read(file: File) -> bytes:
    try:
        data = Path(os.path.expanduser(file)).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {file}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise invalid(f"{file} is not in PEM format")
    return data
