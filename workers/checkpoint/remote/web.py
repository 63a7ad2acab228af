"""Folders on web servers, and on the hub."""

import base64
import netrc
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin, urlsplit

import huggingface_hub as hub
from huggingface_hub.errors import OfflineModeIsEnabled
from obstore.store import HTTPStore

from workers.checkpoint.hub import TIMEOUT_S, HubRevision
from workers.checkpoint.remote.failures import Kind, RequestFailed, of_status
from workers.errors import CheckpointError

_MAX_REDIRECTS = 5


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
        basic = login and f"Basic {base64.b64encode(f'{login[0]}:{login[2]}'.encode()).decode()}"
        return _store(self.name, basic, options)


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
        revision = self.revision
        bearer = f"Bearer {revision.token}" if revision.token else None
        url = hub.hf_hub_url(revision.name, file, revision=revision.commit)
        for _ in range(_MAX_REDIRECTS):
            target = _redirect(url, bearer)
            if target is None:
                return _store(url, bearer, options)
            if urlsplit(target)[:2] != urlsplit(url)[:2]:
                return _store(target, None, options)  # The token is for the hub alone.
            url = target
        raise RequestFailed("the hub redirects in a circle")


def _redirect(url: str, authorization: str | None) -> str | None:
    headers = {"Authorization": authorization} if authorization else {}
    try:
        reply = hub.get_session().head(
            url, headers=headers, timeout=TIMEOUT_S, follow_redirects=False
        )
    except OfflineModeIsEnabled:
        raise RequestFailed("HF_HUB_OFFLINE is set; unset it, or leave out hf://") from None
    except Exception as error:  # The HTTP client's errors share no base with the hub's.
        cause = f"the hub did not answer ({type(error).__name__})"
        raise RequestFailed(cause, Kind.PASSING) from None
    if reply.status_code >= 400:
        raise of_status(reply.status_code)
    return urljoin(url, reply.headers["Location"]) if reply.has_redirect_location else None


def _store(url: str, authorization: str | None, options: dict[str, Any]) -> HTTPStore:
    if authorization:
        options["client_options"]["default_headers"] = {"Authorization": authorization}
    return HTTPStore(url, **options)
