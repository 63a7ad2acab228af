"""Each way in which a host may get its credentials, against stand-ins that issue them."""

import hashlib
import json
import os
import ssl
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import pytest
import trustme
from botocore.credentials import SSOProvider
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

from tests.support.range_server import RangeServer, Reply, xml_error
from tests.support.s3 import set_variables
from tests.workers.checkpoint.remote.reading import assert_reads, opened, refusal
from workers.checkpoint.remote import credentials

SECRET = "hunter2"
ROLE = "arn:aws:iam::123456789012:role/reader"
IMPERSONATE = "/v1/projects/-/serviceAccounts/reader@example.com:generateAccessToken"
SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def folder(two_shards):
    return two_shards


@pytest.fixture
def cloud(server, folder):
    """`cloud(accepted, answers)` serves the model only to an Authorization that has `accepted`.

    `answers` has, by path, a function from a request to a `Reply`.
    """

    def set_up(accepted, answers=None):
        def intercept(request):
            if not request.path.startswith("/model"):
                return (answers or {}).get(request.path, lambda _: Reply(404))(request)
            is_allowed = accepted in request.headers.get("authorization", "")
            return None if is_allowed else xml_error(403, "AccessDenied")

        server.intercept = intercept

    return set_up


def as_json(**values):
    return Reply(200, json.dumps(values).encode())


def in_hours(hours):
    return (datetime.now(UTC) + timedelta(hours=hours)).strftime("%Y-%m-%dT%H:%M:%SZ")


def keys(name, hours=1):
    secrets = {"SecretAccessKey": SECRET, "Token": "session", "SessionToken": "session"}
    return secrets | {"AccessKeyId": name, "Expiration": in_hours(hours)}


def form(request):
    return dict(parse_qsl(request.body.decode()))


def from_sts(request):
    """Keys whose name is the action."""
    action = form(request)["Action"]
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys(action).items())
    result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
    return Reply(200, f"<{action}Response>{result}</{action}Response>".encode())


def write_profiles(tmp_path, config="", of_keys="", encoding="utf-8"):
    (tmp_path / "config").write_text(config, encoding)
    (tmp_path / "credentials").write_text(of_keys, encoding)


def profile_keys(profile, name):
    return f"[{profile}]\naws_access_key_id = {name}\naws_secret_access_key = {SECRET}\n"


@pytest.mark.parametrize("proof", [None, "variable", "file"])
def test_a_containers_role_comes_before_the_default_profile(
    cloud, server, folder, tmp_path, monkeypatch, proof
):
    write_profiles(tmp_path, of_keys=profile_keys("default", "OTHER"))
    (tmp_path / "proof").write_text("file")
    variables = {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.url}/role",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN": "variable\n" if proof == "variable" else None,
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": tmp_path / "proof" if proof == "file" else None,
    }
    set_variables(monkeypatch, variables)
    cloud("Credential=CONTAINER/", {"/role": lambda _: as_json(**keys("CONTAINER"))})
    assert_reads(folder, *opened("s3://model"))
    asked = [request for request in server.requests if request.path == "/role"]
    assert {request.headers.get("authorization") for request in asked} == {proof}
    assert server.requests[-1].headers["x-amz-security-token"] == "session"


def test_a_web_identity_and_a_profile_that_comes_before_it(
    cloud, server, folder, tmp_path, monkeypatch
):
    (tmp_path / "identity").write_text("of-the-pod")
    variables = {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "identity", "AWS_ROLE_ARN": ROLE}
    set_variables(monkeypatch, variables | {"AWS_PROFILE": "work"})
    write_profiles(tmp_path, "[profile work]\nregion = eu-west-1\n")
    cloud("Credential=AssumeRoleWithWebIdentity/", {"/": from_sts})
    assert_reads(folder, *opened("s3://model"))
    assert form(server.requests[0])["WebIdentityToken"] == "of-the-pod"

    refused = f"<ErrorResponse><Error><Code>AccessDenied</Code><Message>{SECRET}</Message></Error>"
    cloud("nobody", {"/": lambda _: Reply(403, f"{refused}</ErrorResponse>".encode())})
    assert SECRET not in refusal("got no credentials .*AccessDenied", opened, "s3://model")

    write_profiles(tmp_path, of_keys=profile_keys("work", "WORK"))
    cloud("Credential=WORK/")
    assert_reads(folder, *opened("s3://model"))


def test_a_web_identity_is_not_sent_to_the_stores_endpoint(server, monkeypatch):
    set_variables(monkeypatch, {"AWS_WEB_IDENTITY_TOKEN_FILE": "a", "AWS_ENDPOINT_URL_STS": None})
    unused = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    client = credentials._aws_session("eu-west-1").create_client("sts", **unused)
    assert client.meta.endpoint_url == "https://sts.eu-west-1.amazonaws.com"


def test_a_profile_that_assumes_a_role(cloud, server, folder, tmp_path):
    config = f"[default]\nrole_arn = {ROLE}\nsource_profile = base\ns3 =\n  use_dualstack = no\n"
    write_profiles(tmp_path, config, profile_keys("base", "BASE"))
    cloud("Credential=AssumeRole/", {"/": from_sts})
    assert_reads(folder, *opened("s3://model"))
    assert "Credential=BASE/" in server.requests[0].headers["authorization"]
    write_profiles(tmp_path, config, profile_keys("base", "BASE"), "utf-8-sig")
    refusal("without a byte-order mark", opened, "s3://model")


def test_a_profile_with_single_sign_on(cloud, folder, tmp_path, monkeypatch):
    start = "https://sso.invalid/start"
    config = f"sso_start_url = {start}\nsso_region = eu-west-1\nsso_role_name = a\n"
    write_profiles(tmp_path, f"[default]\n{config}sso_account_id = 123456789012\n")
    monkeypatch.setattr(SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path))
    issued = {"accessKeyId": "SSO", "secretAccessKey": SECRET, "sessionToken": "session"}
    reply = as_json(roleCredentials=issued | {"expiration": 4 * 10**12})
    cloud("Credential=SSO/", {"/federation/credentials": lambda _: reply})
    refusal("got no credentials .*SSOTokenLoadError.*aws sso login", opened, "s3://model")
    login = {"accessToken": "signed-in", "expiresAt": in_hours(1)}
    (tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(login))
    assert_reads(folder, *opened("s3://model"))


def test_keys_from_a_program_are_renewed_before_they_expire(cloud, folder, tmp_path):
    def issue(name):
        (tmp_path / "issued").write_text(json.dumps(keys(name, hours=0.05) | {"Version": 1}))
        cloud(f"Credential={name}/")

    write_profiles(tmp_path, f"[default]\ncredential_process = cat {tmp_path}/issued\n")
    issue("FIRST")
    source, _ = opened("s3://model")
    issue("SECOND")
    assert source.read_start(SHARD, 99)[0] == (folder / SHARD).read_bytes()[:99]
    (tmp_path / "issued").unlink()
    refusal("got no credentials .*CredentialRetrievalError", opened, "s3://model")


def test_a_program_that_never_answers_has_a_deadline(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    write_profiles(tmp_path, f"[default]\ncredential_process = cat {tmp_path}/pipe\n")
    monkeypatch.setattr(credentials, "_DEADLINE_S", 0.1)
    refusal("got no credentials for the bucket in 0.1 s", opened, "s3://model")
    (tmp_path / "pipe").write_text("")  # Lets it end.


def test_profiles_as_people_save_them(cloud, folder, tmp_path, monkeypatch):
    twice = profile_keys("default", "OLD") + profile_keys("default", "NEW")
    write_profiles(tmp_path, "[default]\r\n", twice.replace("\n", "\r\n"), "utf-8-sig")
    monkeypatch.setenv("AWS_PROFILE", "")
    cloud("Credential=NEW/")
    assert_reads(folder, *opened("s3://model"))
    variables = {"AWS_PROFILE": "gone", "AWS_ACCESS_KEY_ID": "OWN", "AWS_SECRET_ACCESS_KEY": SECRET}
    set_variables(monkeypatch, variables)
    cloud("Credential=OWN/")
    assert_reads(folder, *opened("s3://model"))


def test_the_instances_role_is_not_asked_for_when_that_is_switched_off(cloud, server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    cloud("nobody")
    refusal("got no credentials .*no instance role", opened, "s3://model")
    assert {request.path for request in server.requests} == {"/model/config.json"}


@pytest.fixture
def log_in(tmp_path):
    """Writes the file of `gcloud auth application-default login`."""
    path = tmp_path / "application_default_credentials.json"
    return lambda login: path.write_text(json.dumps(login), "utf-8-sig")


@pytest.fixture
def external_account(server, tmp_path):
    (tmp_path / "identity").write_text("of-the-pod")
    return {
        "type": "external_account",
        "audience": "//iam.invalid/projects/1/locations/global/workloadIdentityPools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }


@pytest.fixture
def user(server, monkeypatch):
    # google-auth takes no endpoint from the file.
    endpoint = "google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT"
    monkeypatch.setattr(endpoint, f"{server.url}/token")
    return {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}


def token(value, seconds=3600):
    return {"/token": lambda _: as_json(access_token=value, expires_in=seconds)}


def impersonated(request):
    if request.headers["authorization"] != "Bearer own" or not json.loads(request.body)["scope"]:
        return Reply(403, json.dumps({"error": {"status": "PERMISSION_DENIED"}}).encode())
    return as_json(accessToken="borrowed", expireTime=in_hours(1))


@pytest.fixture
def iam(tmp_path, monkeypatch):
    """The URL at which the token "own" borrows a service account's. It has to be HTTPS."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with RangeServer(tmp_path, tls=tls) as running:
        running.intercept = impersonated
        yield running.url + IMPERSONATE


def test_an_external_account(cloud, server, folder, log_in, external_account, iam):
    log_in(external_account)
    cloud("Bearer own", token("own"))
    assert_reads(folder, *opened("gs://model"))
    assert form(server.requests[0])["subject_token"] == "of-the-pod"

    log_in(external_account | {"service_account_impersonation_url": iam})
    cloud("Bearer borrowed", token("own"))
    assert_reads(folder, *opened("gs://model"))


def test_an_impersonated_login(cloud, folder, log_in, user, iam):
    login = {"type": "impersonated_service_account", "source_credentials": user}
    log_in(login | {"service_account_impersonation_url": iam})
    cloud("Bearer borrowed", token("own"))
    assert_reads(folder, *opened("gs://model"))
    cloud("Bearer borrowed", token("of-a-stranger"))
    refusal("got no credentials .*PERMISSION_DENIED", opened, "gs://model")


def test_a_users_token_is_renewed_until_the_login_is_revoked(cloud, folder, log_in, user):
    log_in(user)
    cloud("Bearer first", token("first", seconds=1))
    source, _ = opened("gs://model")
    cloud("Bearer second", token("second", seconds=1))
    assert source.read_start(SHARD, 99)[0] == (folder / SHARD).read_bytes()[:99]

    revoked = json.dumps({"error": "invalid_grant", "error_description": SECRET}).encode()
    cloud("nobody", {"/token": lambda _: Reply(400, revoked)})
    message = r"got no credentials for gs://model \(RefreshError: invalid_grant\)"
    assert SECRET not in refusal(message, source.read_start, SHARD, 99)


@pytest.mark.parametrize(
    "name",
    ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"],
)
def test_a_service_accounts_key_signs_its_own_tokens(
    cloud, server, folder, tmp_path, monkeypatch, log_in, external_account, name
):
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    info = {"type": "service_account", "private_key": private.decode(), "private_key_id": "1"}
    text = json.dumps(info | {"client_email": "a@example.com", "token_uri": f"{server.url}/token"})
    (tmp_path / "key.json").write_text(text)
    monkeypatch.setenv(name, text if name.endswith("KEY") else str(tmp_path / "key.json"))
    log_in(external_account)
    cloud("Bearer ")
    assert_reads(folder, *opened("gs://model"))
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    signed = server.requests[-1].headers["authorization"].removeprefix("Bearer ")
    assert jwt.decode(signed, public)["iss"] == "a@example.com"


@pytest.mark.parametrize(
    ("name", "value", "sent"),
    [("GOOGLE_SKIP_SIGNATURE", "true", None), ("GOOGLE_BEARER_TOKEN", "given", "Bearer given")],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_login_that_does_not_count_is_not_read(
    server, folder, tmp_path, monkeypatch, external_account, name, value, sent, named
):
    path = tmp_path / "application_default_credentials.json"
    path.write_text(json.dumps(external_account))
    monkeypatch.setenv(name, value)
    if named:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    assert_reads(folder, *opened("gs://model"))
    assert {request.headers.get("authorization") for request in server.requests} == {sent}
