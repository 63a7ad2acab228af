"""Folders in S3 and Cloud Storage, and the settings with which a host reaches them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from workers.checkpoint.remote import credentials
from workers.checkpoint.remote.credentials import variable
from workers.checkpoint.remote.retries import peek_headers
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
    linked = False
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
        region, endpoint = self.region or _aws_region(profile), _aws_endpoint(profile)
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
        """S3 tells anyone where a bucket is, in a header that the library does not pass on."""
        endpoint = _aws_endpoint(credentials.aws_profile()) or "https://s3.amazonaws.com"
        headers = peek_headers(f"{endpoint}/{self.bucket}", "HEAD", {})
        region = headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None


@dataclass(frozen=True)
class GcsFolder:
    bucket: str
    prefix: str
    public: bool = False
    linked = False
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
        access, login = self.access(), credentials.google_login()
        config: Any = {"base_url": access.endpoint} if access.endpoint else {}
        token, has_key = variable("GOOGLE_BEARER_TOKEN"), any(map(variable, _GOOGLE_KEYS))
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


def _is_on(name: str) -> bool:
    return variable(name).lower() in ("1", "true", "on", "yes", "y")


def _aws_region(profile: dict[str, str]) -> str:
    given = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or profile.get("region")
    return given or "us-east-1"


def _aws_endpoint(profile: dict[str, str]) -> str:
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if value := variable(name):
            return _checked_endpoint(value, name)
    return _checked_endpoint(profile.get("endpoint_url", ""), "the AWS profile's endpoint_url")


def _checked_endpoint(url: str, origin: str) -> str:
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#]*)?", url, re.ASCII):
        raise CheckpointError(f"{origin} must look like https://HOST or http://HOST:PORT")
    return url.rstrip("/")
