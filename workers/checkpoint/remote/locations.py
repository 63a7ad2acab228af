"""The places that hold remote checkpoints: S3, Cloud Storage, web servers and the hub.

Each is sent to every host, where `connect` makes a store with that host's own credentials. `cure`
says what to do when those are refused.
"""

import base64
import json
import netrc
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import GCSStore, HTTPStore, S3Store

from workers.checkpoint.hub import HubRevision
from workers.checkpoint.remote import credentials
from workers.checkpoint.remote.credentials import variable
from workers.checkpoint.retries import peek_headers
from workers.errors import CheckpointError

# The storage library's own names for a service account's key.
_GOOGLE_KEY_FILES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
_GOOGLE_KEYS = (*_GOOGLE_KEY_FILES, "GOOGLE_SERVICE_ACCOUNT_KEY")
# Given no key, it parses the login that it will not use, and fails on the kinds that it lacks.
_NO_GOOGLE_KEY = json.dumps(
    {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
)


@dataclass(frozen=True)
class S3Access:
    """How this host reaches a bucket in S3."""

    region: str
    endpoint: str  # Empty for AWS itself.
    ca_bundle: str
    keys: credentials.Provider | None  # None if requests are not signed.


@dataclass(frozen=True)
class GcsAccess:
    """How this host reaches a bucket in Cloud Storage."""

    endpoint: str  # Empty for Google itself.
    is_signed: bool
    key_file: str  # Of the credentials that count. Empty if they are in no file.


@dataclass(frozen=True)
class S3Folder:
    bucket: str
    prefix: str
    public: bool = False
    region: str | None = None  # As the bucket gives it, where the environment's is wrong.
    cure = (
        "Every host needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, an AWS_PROFILE or a role, "
        "with s3:GetObject there. Without s3:ListBucket, a wrong path is refused in the same way. "
        "An SSO profile needs `aws sso login`; a public bucket needs only AWS_SKIP_SIGNATURE=true."
    )

    @property
    def name(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def is_set_up(self) -> bool:
        """Whether this host has been told which credentials to use, or to use none."""
        return _is_on("AWS_SKIP_SIGNATURE") or credentials.has_aws_credentials()

    def access(self) -> S3Access:
        profile = credentials.aws_profile()
        given = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or profile.get("region")
        region = self.region or given or "us-east-1"
        endpoint = _aws_endpoint(profile)
        bundle = variable("AWS_CA_BUNDLE") or profile.get("ca_bundle", "")
        is_signed = not (self.public or _is_on("AWS_SKIP_SIGNATURE"))
        keys = credentials.aws_provider(region) if is_signed else None
        return S3Access(region, endpoint, bundle, keys)

    def connect(self, file: str, **options: Any) -> S3Store:
        access = self.access()
        config: Any = {"region": access.region, "skip_signature": access.keys is None}
        if access.endpoint:
            config["endpoint"] = access.endpoint
        if bundle := access.ca_bundle:
            try:
                options["client_options"]["root_certificate"] = Path(bundle).read_bytes()
            except OSError as error:
                raise CheckpointError(f"cannot read the CA bundle {bundle}: {error}") from None
        options["credential_provider"] = access.keys
        try:
            return S3Store(self.bucket, prefix=self.prefix or None, config=config, **options)
        except (BaseError, ValueError):
            raise CheckpointError(
                f"this host's AWS_* variables are not valid for {self.name}. Unset any that are "
                "empty, and check the others."
            ) from None

    def ask_region(self) -> str | None:
        """The bucket's region, which S3 tells anyone in a header that the library drops."""
        endpoint = _aws_endpoint(credentials.aws_profile()) or "https://s3.amazonaws.com"
        headers = peek_headers(f"{endpoint}/{self.bucket}", "HEAD", {})
        region = headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None


@dataclass(frozen=True)
class GcsFolder:
    bucket: str
    prefix: str
    public: bool = False
    cure = (
        "Every host needs GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login` "
        "or a service account of its own, with storage.objects.get there."
    )

    @property
    def name(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}".rstrip("/")

    def is_set_up(self) -> bool:
        """Whether this host has been told which credentials to use, or to use none."""
        has_key = any(map(variable, ("GOOGLE_BEARER_TOKEN", *_GOOGLE_KEYS)))
        return _is_on("GOOGLE_SKIP_SIGNATURE") or has_key or bool(credentials.google_login())

    def access(self) -> GcsAccess:
        endpoint = _checked_endpoint(variable("GOOGLE_BASE_URL"), "GOOGLE_BASE_URL")
        key_file = next(filter(None, map(variable, _GOOGLE_KEY_FILES)), credentials.google_login())
        is_signed = not (self.public or _is_on("GOOGLE_SKIP_SIGNATURE"))
        return GcsAccess(endpoint, is_signed, str(key_file or ""))

    def connect(self, file: str, **options: Any) -> GCSStore:
        access = self.access()
        login = credentials.google_login()
        config: Any = {"base_url": access.endpoint} if access.endpoint else {}
        token = variable("GOOGLE_BEARER_TOKEN")
        has_key = any(map(variable, _GOOGLE_KEYS))
        if not access.is_signed:
            config["skip_signature"] = True
        elif token:
            config["bearer_token"] = token
        elif login and not has_key:
            options["credential_provider"] = credentials.google_provider(login)
        # Otherwise the storage library uses that key, or the machine's own service account.
        if not has_key and (login or token or not access.is_signed):
            config["service_account_key"] = _NO_GOOGLE_KEY
        try:
            return GCSStore(self.bucket, prefix=self.prefix or None, config=config, **options)
        except (BaseError, ValueError):  # Its message may quote the key.
            raise CheckpointError(
                f"this host's Google credentials cannot be used for {self.name}. Check its "
                "GOOGLE_* variables: a key must be the readable JSON key of a service account."
            ) from None


@dataclass(frozen=True)
class WebFolder:
    name: str  # Its URL.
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
        if login is not None:
            basic = base64.b64encode(f"{login[0]}:{login[2]}".encode()).decode()
            options["client_options"]["default_headers"] = {"Authorization": f"Basic {basic}"}
        return HTTPStore(self.name, **options)


@dataclass(frozen=True)
class HubFolder:
    """A commit on the hub. Its files never change, and each has its own link, which expires."""

    revision: HubRevision
    cure = "Accept the model's terms on the hub, and set HF_TOKEN to a token of that account."

    @property
    def name(self) -> str:
        return f"hf://{self.revision.name}"

    def connect(self, file: str, **options: Any) -> HTTPStore:
        """Follows the hub to its CDN once, not for each range: the hub limits such calls."""
        url, headers = self.revision.link(file)
        if headers:
            options["client_options"]["default_headers"] = headers
        return HTTPStore(url, **options)


Bucket = S3Folder | GcsFolder
Location = Bucket | WebFolder | HubFolder


def _is_on(name: str) -> bool:
    return variable(name).lower() in ("1", "true", "on", "yes", "y")


def _aws_endpoint(profile: dict[str, str]) -> str:
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if value := variable(name):
            return _checked_endpoint(value, name)
    return _checked_endpoint(profile.get("endpoint_url", ""), "the AWS profile's endpoint_url")


def _checked_endpoint(url: str, origin: str) -> str:
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#]*)?", url, re.ASCII):
        raise CheckpointError(f"{origin} must look like https://HOST or http://HOST:PORT")
    return url.rstrip("/")
