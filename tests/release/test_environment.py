"""The variables that lead to a checkpoint still have their effect, as a store on loopback sees it.

Those of keys, of the hub and of cache folders are tested with the servers that read them.
"""

import base64
import json
import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.release import internals
from tests.release.checkpoints import stores
from tests.support.range_server import Reply
from tests.support.s3 import set_variables

AWS_KEYS = {"AWS_ACCESS_KEY_ID": "AKIDOFVARIABLE", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture
def store(models, tmp_path):
    """AWS_ENDPOINT_URL and GOOGLE_BASE_URL lead to it."""
    with stores(models, tmp_path) as files:
        yield files


def headers_sent(store, url, variables):
    """Plans the model at that URL, and gives the headers with which its weights were asked for."""
    with pytest.MonkeyPatch.context() as patch:
        set_variables(patch, variables)
        assert json.loads(internals.call("plan", url, "--tpu", "v6e:1x1", "--json"))["fits"]
    return [each for each in store.requests if each.path.endswith(".safetensors")][-1].headers


def test_aws_keys_and_region_sign_requests(store):
    more = {"AWS_SESSION_TOKEN": "session", "AWS_REGION": "eu-north-1"}
    headers = headers_sent(store, "s3://models/hybrid", AWS_KEYS | more)
    assert "Credential=AKIDOFVARIABLE/" in headers["authorization"]
    assert "/eu-north-1/s3/" in headers["authorization"]
    assert headers["x-amz-security-token"] == "session"


def test_an_aws_profile_is_read_from_the_files_named(store, tmp_path):
    keys, config = tmp_path / "keys.ini", tmp_path / "settings.ini"
    keys.write_text("[team]\naws_access_key_id = AKIDOFPROFILE\naws_secret_access_key = secret\n")
    config.write_text("[profile team]\nregion = ap-south-1\n")
    files = {"AWS_SHARED_CREDENTIALS_FILE": keys, "AWS_CONFIG_FILE": config}
    headers = headers_sent(store, "s3://models/hybrid", files | {"AWS_PROFILE": "team"})
    assert "Credential=AKIDOFPROFILE/" in headers["authorization"]
    assert "/ap-south-1/s3/" in headers["authorization"]


def test_aws_skip_signature_overrides_keys(store):
    variables = AWS_KEYS | {"AWS_SKIP_SIGNATURE": "true"}
    assert "authorization" not in headers_sent(store, "s3://models/hybrid", variables)


def test_a_google_token_is_sent(store):
    headers = headers_sent(store, "gs://models/hybrid", {"GOOGLE_BEARER_TOKEN": "token"})
    assert headers["authorization"] == "Bearer token"


@pytest.fixture
def service_account(store):
    """Its key, as JSON. A client may sign a token with it, or exchange it for one at the store."""
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    granted = Reply(200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode())
    serve = store.intercept
    store.intercept = lambda request: granted if request.path == "/token" else serve(request)
    key = {"type": "service_account", "client_email": "reader@example.com", "private_key_id": "1"}
    return json.dumps(key | {"private_key": pem.decode(), "token_uri": f"{store.url}/token"})


def test_a_google_key_is_taken_as_a_file_or_as_text_unless_skipped(
    store, service_account, tmp_path
):
    (tmp_path / "key.json").write_text(service_account)
    as_file = {"GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "key.json"}
    for variables in (as_file, {"GOOGLE_SERVICE_ACCOUNT_KEY": service_account}):
        headers = headers_sent(store, "gs://models/hybrid", variables)
        assert headers["authorization"].startswith("Bearer ")
    skipped = as_file | {"GOOGLE_SKIP_SIGNATURE": "true"}
    assert "authorization" not in headers_sent(store, "gs://models/hybrid", skipped)


def test_netrc_names_the_file_of_logins(store, tmp_path):
    (tmp_path / "logins").write_text("machine 127.0.0.1 login reader password word\n")
    headers = headers_sent(store, f"{store.url}/models/hybrid", {"NETRC": tmp_path / "logins"})
    assert headers["authorization"] == f"Basic {base64.b64encode(b'reader:word').decode()}"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "AWS_CA_BUNDLE"])
def test_a_private_authority_is_trusted(models, tmp_path, variable):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with stores(models, tmp_path, tls=context) as store:
        variables = AWS_KEYS | {variable: tmp_path / "authority.pem"}
        assert "authorization" in headers_sent(store, "s3://models/hybrid", variables)
