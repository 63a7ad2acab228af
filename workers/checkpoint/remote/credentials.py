"""This host's credentials for S3 and Cloud Storage, from botocore and google-auth.

The libraries are imported only when they are needed. Their messages may quote a key or a server's
reply, so none is passed on.
"""

import configparser
import json
import os
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from workers.checkpoint.retries import Kind, RequestFailed
from workers.errors import CheckpointError

_T = TypeVar("_T")

# Gives credentials in the storage library's form. They are marked as expiring at once, so it asks
# again for each request, and the cloud's library decides when to renew them.
Provider = Callable[[], Any]

_DEADLINE_S = 60
_AWS_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_AWS_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_AWS_PROFILE_SOURCES = {
    *("aws_access_key_id", "aws_secret_access_key", "credential_process", "login_session"),
    *("role_arn", "sso_session", "sso_start_url"),
}
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()  # A Secret made from a file ends in a newline.


def aws_profile() -> dict[str, str]:
    """The chosen profile's settings."""
    return cast(dict[str, str], _aws_config()["profiles"][variable("AWS_PROFILE") or "default"])


def has_aws_credentials() -> bool:
    """Whether variables or the profile name credentials. An instance's role does not count."""
    in_profile = _AWS_PROFILE_SOURCES & aws_profile().keys()
    return any(map(variable, (*_AWS_KEYS, *_AWS_ROLES))) or bool(in_profile)


def aws_provider(region: str) -> Provider:
    """A provider of this host's AWS keys. Raises at once if there are none."""
    credentials = _obtain(partial(_find_aws_credentials, region))

    def provide() -> dict[str, Any]:
        keys = _obtain(credentials.get_frozen_credentials)
        given = {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token or None,
        }
        if not all(key.isascii() and key.isprintable() for key in given.values() if key):
            raise CheckpointError("an AWS key on this host holds a stray character; copy it again")
        return given | {"expires_at": datetime.now(UTC)}

    provide()
    return provide


def _aws_config() -> dict[str, Any]:
    """Both of the AWS CLI's files in botocore's form. Its own parser refuses a BOM."""
    from botocore.configloader import build_profile_map

    name = variable("AWS_PROFILE") or "default"
    config, credentials = (_read_ini(variable(key) or path) for key, path in _AWS_FILES.items())
    merged: dict[str, Any] = build_profile_map(config)
    for section, values in (*config.items(), *credentials.items()):
        merged["profiles"].setdefault(section.removeprefix("profile "), {}).update(values)
    if name not in {"default", *merged["profiles"]} and not variable("AWS_ACCESS_KEY_ID"):
        raise CheckpointError(f"AWS_PROFILE is {name!r}, but this host has no such profile")
    merged["profiles"].setdefault(name, {})
    return merged


def _read_ini(path: str) -> dict[str, dict[str, Any]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):  # Its message quotes the line.
        raise CheckpointError(f"{path} is not a valid INI file; mend or remove it") from None
    return {section: _with_subsections(dict(parser[section])) for section in parser.sections()}


def _with_subsections(values: dict[str, str]) -> dict[str, Any]:
    """Indented `key = value` lines under a key become a dict, as botocore expects."""
    pairs = partial(re.findall, r"(?m)^(\S+?)\s*=\s*(.*)$")
    given = ((key, text) for key, text in values.items() if text)
    return {key: dict(pairs(text)) if text.startswith("\n") else text for key, text in given}


def _find_aws_credentials(region: str) -> Any:
    from botocore import credentials, exceptions

    environ = {name: value for name in os.environ if (value := variable(name))}
    try:
        if any(map(variable, _AWS_KEYS)):
            # Exported keys are never renewed, so the server is left to say if they have expired.
            keys = {"token": ["AWS_SESSION_TOKEN", "AWS_TOKEN"], "expiry_time": ""}
            if not (found := credentials.EnvProvider(environ, keys).load()):
                raise exceptions.PartialCredentialsError(provider="env", cred_var=_AWS_KEYS[0])
            return found
        found = credentials.CredentialResolver(_aws_sources(region, environ)).load_credentials()
    except exceptions.PartialCredentialsError as error:
        if error.kwargs["provider"] not in ("env", "config-file"):
            raise
        raise CheckpointError(
            "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither; so too in a profile"
        ) from None
    except exceptions.ConfigParseError as error:
        raise CheckpointError(
            f"botocore cannot parse {error.kwargs['path']}. Save it without a byte-order mark, "
            "and with no section or key given twice."
        ) from None
    if found is None:
        raise RequestFailed("none are set, and it has no instance role", Kind.NO_CREDENTIALS)
    return found


def _aws_sources(region: str, environ: dict[str, str]) -> list[Any]:
    """botocore's providers, in the order that docs/buckets.md gives."""
    from botocore import credentials

    session = _aws_session(region)
    usual = credentials.create_credential_resolver(session, region_name=region)
    container = credentials.ContainerProvider(environ)
    web_identity = usual.get_provider("assume-role-with-web-identity")
    if _uses_a_pods_role():
        return [web_identity, container, usual.get_provider("iam-role")]
    name = variable("AWS_PROFILE") or "default"
    keys = credentials.ConfigProvider("~/.aws", name, lambda _: session.full_config)
    indirect = map(usual.get_provider, ("sso", "login", "custom-process"))
    of_the_profile = [usual.get_provider("assume-role"), web_identity, keys, *indirect]
    # A profile may give no more than a region.
    return [*of_the_profile, container, usual.get_provider("iam-role")]


def _uses_a_pods_role() -> bool:
    in_profile = variable("AWS_PROFILE") and _AWS_PROFILE_SOURCES & aws_profile().keys()
    return any(map(variable, _AWS_ROLES)) and not in_profile


def _aws_session(region: str) -> Any:
    from botocore.session import Session

    class WithOurConfig(Session):  # type: ignore[misc]
        full_config = _aws_config()

    name = variable("AWS_PROFILE") or None
    pods_role = _uses_a_pods_role()
    # A profile that is given as an argument makes botocore ignore a web identity's variables.
    session = WithOurConfig(
        {"profile": (None, [], name, None)}, profile=None if pods_role else name
    )
    session.set_config_variable("region", region)
    session.register_component("data_loader", _aws_models())
    if endpoint := variable("AWS_METADATA_ENDPOINT"):  # The storage library's name for it.
        session.set_config_variable("ec2_metadata_service_endpoint", endpoint)
    if pods_role and not variable("AWS_ENDPOINT_URL_STS"):
        # AWS_ENDPOINT_URL names the store, which is not where a web identity is exchanged.
        session.set_config_variable("ignore_configured_endpoint_urls", True)
    return session


@cache
def _aws_models() -> Any:
    """A loader of the services' descriptions, shared because they are slow to parse."""
    from botocore.loaders import create_loader

    return create_loader()


def google_login() -> Path | None:
    """The file of this host's application default credentials, if it has one."""
    if named := variable("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    folder = os.path.expanduser(variable("CLOUDSDK_CONFIG") or "~/.config/gcloud")
    path = Path(folder, "application_default_credentials.json")
    return path if path.is_file() else None


def google_provider(login: Path) -> Provider:
    """A provider of the login's tokens. Raises at once if it gives none."""
    from google.auth.transport.requests import Request

    credentials = _read_google_login(login)
    request = Request()
    lock = threading.Lock()

    def renew() -> None:
        with lock:
            if not credentials.valid:
                credentials.refresh(request)

    def provide() -> dict[str, Any]:
        if not credentials.valid:
            _obtain(renew)
        return {"token": credentials.token, "expires_at": datetime.now(UTC)}

    provide()
    return provide


def _read_google_login(login: Path) -> Any:
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.oauth2 import service_account

    try:
        info = json.loads(login.read_bytes())
        # Not `default()`, which runs gcloud and calls another API, only to learn the project.
        with warnings.catch_warnings(action="ignore"):  # It warns against strangers' files.
            credentials, _ = google.auth.load_credentials_from_dict(info)  # type: ignore[no-untyped-call]
    except Exception as error:
        cause = (
            error.strerror if isinstance(error, OSError) else "it is damaged, or of another kind"
        )
        raise CheckpointError(
            f"this host's Google credentials cannot be used ({login}: {cause}). They must be a "
            "service account's key, an application-default login or a workload identity's config."
        ) from None
    credentials = with_scopes_if_required(credentials, _GOOGLE_SCOPES)  # type: ignore[no-untyped-call]
    if isinstance(credentials, service_account.Credentials):
        # It then signs its own tokens, without a request.
        return credentials.with_always_use_jwt_access(True)  # type: ignore[no-untyped-call]
    return credentials


def _obtain(call: Callable[[], _T]) -> _T:
    """Calls a cloud's library within a deadline: it may run a program, or ask for a code."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except CheckpointError as error:
            outcome.set_exception(error)
        except Exception as error:
            outcome.set_exception(RequestFailed(_safe_cause(error), Kind.NO_CREDENTIALS))

    threading.Thread(target=run, name="credentials", daemon=True).start()
    try:
        return outcome.result(_DEADLINE_S)
    except TimeoutError:
        raise CheckpointError(
            f"this host got no credentials for the bucket in {_DEADLINE_S} s. Check that the "
            "service or program that issues them answers, without asking for input."
        ) from None


def _safe_cause(error: Exception) -> str:
    """The error's type, and the path, error code or status that it names."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    known = r"""An error occurred \((\w{1,64})\)|['"]error['"]: *['"](\w{1,64})['"]"""
    known += r"|\b(PERMISSION_DENIED|UNAUTHENTICATED)\b|non 200 response (\d{3})"
    found = re.search(known, str(error))
    return type(error).__name__ + (f": {found[found.lastindex or 0]}" if found else "")
