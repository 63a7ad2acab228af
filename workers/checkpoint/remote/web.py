"""Folders on web servers, and on the hub."""

import base64
import netrc
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from obstore.store import HTTPStore

from workers.checkpoint.hub import HubRevision
from workers.errors import CheckpointError


@dataclass(frozen=True)
class WebFolder:
    name: str  # Its URL.
    linked = False
    cure = "Every host needs that server's login in ~/.netrc, or in the file that NETRC names."

    def connect(self, file: str, **options: Any) -> HTTPStore:
        path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
        try:
            # Not its `default` entry, which would give a password to any server.
            login = netrc.netrc(path).hosts.get(urlsplit(self.name).hostname or "")
        except OSError:
            login = None
        except (netrc.NetrcParseError, UnicodeDecodeError):  # Its message quotes the line.
            raise CheckpointError(f"{path} is not a valid netrc file; mend or remove it") from None
        if login is None:
            return _store(self.name, {}, options)
        basic = base64.b64encode(f"{login[0]}:{login[2]}".encode()).decode()
        return _store(self.name, {"Authorization": f"Basic {basic}"}, options)


@dataclass(frozen=True)
class HubFolder:
    revision: HubRevision
    linked = True
    cure = "Accept the model's terms on the hub, and set HF_TOKEN to a token of that account."

    @property
    def name(self) -> str:
        return f"hf://{self.revision.name}"

    def connect(self, file: str, **options: Any) -> HTTPStore:
        """Follows the hub to its CDN once, not for each range: the hub limits such calls."""
        return _store(*self.revision.link(file), options)


def _store(url: str, headers: dict[str, str], options: dict[str, Any]) -> HTTPStore:
    if headers:
        options["client_options"]["default_headers"] = headers
    return HTTPStore(url, **options)
