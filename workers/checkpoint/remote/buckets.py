"""S3 and Cloud Storage, and where a host finds its credentials for them."""

import configparser
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from workers.checkpoint.remote.retries import peek_headers
from workers.errors import CheckpointError

_AWS_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}
_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")
# The storage library exchanges these for keys itself, and renews those.
_AWS_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_PROFILES_FOR_THE_CLI = {"sso_session", "sso_start_url", "role_arn", "credential_process"}
_GOOGLE_KEYS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)


@dataclass(frozen=True)
class S3Folder:
    bucket: str
    prefix: str
    public: bool = False
    region: str | None = None  # As the bucket gives it, where the environment's is wrong.
    linked = False
    cure = (
        "Every host needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, an AWS_PROFILE or a role, "
        "with s3:GetObject there. Without s3:ListBucket, a wrong path is refused in the same way."
    )

    @property
    def name(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def is_set_up(self) -> bool:
        """Whether this host has been told which credentials to use, or to use none."""
        told = _is_on("AWS_SKIP_SIGNATURE") or any(map(_variable, _AWS_ROLES))
        return told or bool(_aws_keys(_aws_profile()))

    def connect(self, file: str, **options: Any) -> S3Store:
        profile = _aws_profile()
        config: Any = {"region": self.region or _aws_region(profile)}
        if endpoint := _aws_endpoint(profile):
            config["endpoint"] = endpoint
        if self.public or _is_on("AWS_SKIP_SIGNATURE"):
            config["skip_signature"] = True
        else:
            config |= _aws_keys(profile)
        if bundle := _variable("AWS_CA_BUNDLE") or profile.get("ca_bundle"):
            try:
                options["client_options"]["root_certificate"] = Path(bundle).read_bytes()
            except OSError as error:
                raise CheckpointError(f"cannot read the CA bundle {bundle}: {error}") from None
        try:
            return S3Store(self.bucket, prefix=self.prefix or None, config=config, **options)
        except (BaseError, ValueError):
            raise CheckpointError(
                f"this host's AWS_* variables are not valid for {self.name}. Unset any that are "
                "empty, and check the others."
            ) from None

    def ask_region(self) -> str | None:
        """S3 tells anyone where a bucket is, in a header that the library does not pass on."""
        endpoint = _aws_endpoint(_aws_profile()) or "https://s3.amazonaws.com"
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
        told = _is_on("GOOGLE_SKIP_SIGNATURE") or any(map(_variable, _GOOGLE_KEYS))
        return told or _gcloud_login().is_file()

    def connect(self, file: str, **options: Any) -> GCSStore:
        config: Any = {}
        if endpoint := _checked_endpoint(_variable("GOOGLE_BASE_URL"), "GOOGLE_BASE_URL"):
            config["base_url"] = endpoint
        if self.public:
            config["skip_signature"] = True
        elif token := _variable("GOOGLE_BEARER_TOKEN"):
            config["bearer_token"] = token
        elif not any(map(_variable, _GOOGLE_KEYS)) and _gcloud_login().is_file():
            config["application_credentials"] = str(_gcloud_login())
        try:
            return GCSStore(self.bucket, prefix=self.prefix or None, config=config, **options)
        except (BaseError, ValueError):  # Its message may quote the key.
            raise CheckpointError(
                f"this host's Google credentials cannot be used for {self.name}. They must be a "
                "readable JSON key of a service account, or an application-default login."
            ) from None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()  # A Secret made from a file ends in a newline.


def _is_on(name: str) -> bool:
    return _variable(name).lower() in ("1", "true", "on", "yes", "y")


def _gcloud_login() -> Path:
    folder = os.path.expanduser(_variable("CLOUDSDK_CONFIG") or "~/.config/gcloud")
    return Path(folder, "application_default_credentials.json")


def _aws_profile() -> dict[str, str]:
    """The chosen profile's settings from both of the AWS CLI's files, which the library ignores."""
    name = _variable("AWS_PROFILE") or "default"
    sections = []
    for variable, usual in _AWS_FILES.items():
        path = os.path.expanduser(_variable(variable) or usual)
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):  # Its message quotes the line.
            raise CheckpointError(f"{path} is not a valid INI file; mend or remove it") from None
        sections += [parser[each] for each in (f"profile {name}", name) if each in parser]
    if not sections and name != "default" and not _variable("AWS_ACCESS_KEY_ID"):
        raise CheckpointError(f"AWS_PROFILE is {name!r}, but this host has no such profile")
    return {key: value for section in sections for key, value in section.items()}


def _aws_keys(profile: dict[str, str]) -> dict[str, str]:
    keys = {key: value for key in _AWS_KEYS if (value := _variable(f"AWS_{key.upper()}"))}
    if not keys and (_variable("AWS_PROFILE") or not any(map(_variable, _AWS_ROLES))):
        if indirect := sorted(_PROFILES_FOR_THE_CLI & profile.keys()):
            raise CheckpointError(
                f"the AWS profile uses {indirect[0]}, which only the AWS CLI can follow. Run "
                '`eval "$(aws configure export-credentials --format env)"` first, or set '
                "AWS_SKIP_SIGNATURE=true for a public bucket."
            )
        keys = {key: value for key in _AWS_KEYS if (value := profile.get(f"aws_{key}", ""))}
    if keys and not {"access_key_id", "secret_access_key"} <= keys.keys():
        raise CheckpointError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")
    if not all(value.isascii() and value.isprintable() for value in keys.values()):
        raise CheckpointError("an AWS key on this host holds a stray character; copy it again")
    return keys


def _aws_region(profile: dict[str, str]) -> str:
    given = _variable("AWS_REGION") or _variable("AWS_DEFAULT_REGION") or profile.get("region")
    return given or "us-east-1"


def _aws_endpoint(profile: dict[str, str]) -> str:
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if value := _variable(name):
            return _checked_endpoint(value, name)
    return _checked_endpoint(profile.get("endpoint_url", ""), "the AWS profile's endpoint_url")


def _checked_endpoint(url: str, origin: str) -> str:
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#]*)?", url, re.ASCII):
        raise CheckpointError(f"{origin} must look like https://HOST or http://HOST:PORT")
    return url.rstrip("/")
