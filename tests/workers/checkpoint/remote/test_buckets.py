"""S3 against a real server; Cloud Storage and the clouds' credential services against stand-ins."""

import json
import shutil

import pytest

from tests.support.range_server import Reply, xml_error
from tests.support.s3 import BUCKET, KEY_ID, PUBLIC, SECRET, set_variables
from tests.workers.checkpoint.remote.reading import assert_reads, host_reader, opened, refusal

WRONG = "wrong-and-private"


@pytest.fixture
def private(s3, folder, monkeypatch, request):
    set_variables(monkeypatch, s3.env)
    return s3.upload(folder, f"a folder/+ 100%/{request.node.originalname}")


def forget_keys(monkeypatch):
    set_variables(monkeypatch, {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None})


def test_s3_gives_what_safetensors_reads(private, folder, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY_ID}\n")
    source, reads = opened(private)
    assert (source.name, source.files()) == (private, {path.name for path in folder.iterdir()})
    assert_reads(folder, source, reads)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", WRONG, r"refused \(HTTP 403 SignatureDoesNotMatch\). Every host"),
        ("AWS_ACCESS_KEY_ID", WRONG, r"refused \(HTTP 403 InvalidAccessKeyId\)"),
        ("AWS_ACCESS_KEY_ID", None, "set both"),
        ("AWS_ACCESS_KEY_ID", f"{WRONG}\n{WRONG}", "stray character"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL must look like"),
    ],
)
def test_wrong_credentials_on_the_controller_or_on_one_host(
    private, monkeypatch, variable, value, message
):
    source, reads = opened(private)
    set_variables(monkeypatch, {variable: value})
    shown = refusal(message, opened, private)
    shown += refusal(message, list, host_reader(source).stream(reads))
    assert not any(secret in shown for secret in (WRONG, KEY_ID, SECRET))


def test_a_missing_key_or_bucket_is_named(private):
    refusal(r"/typo has no config.json \(HTTP 404 NoSuchKey", opened, f"s3://{BUCKET}/typo")
    refusal("the bucket of s3://typo/model does not exist", opened, "s3://typo/model")


def test_an_object_that_is_replaced_is_noticed(private, s3, folder):
    source, reads = opened(private)
    path = max(folder.glob("*.safetensors"))
    s3.put(f"{source.objects.location.prefix}/{path.name}", path.read_bytes()[:-4] + bytes(4))
    refusal(f"{path.name} has changed .*etag", list, host_reader(source).stream(reads))


def test_only_a_public_folder_needs_no_credentials(private, s3, folder, server, monkeypatch):
    public = s3.upload(folder, f"{PUBLIC}/model")
    forget_keys(monkeypatch)
    assert_reads(folder, *opened(public))
    assert server.requests == []  # The metadata service was not asked.
    refusal("this host got no credentials .* AWS_ACCESS_KEY_ID", opened, private)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    refusal("was refused .*AccessDenied", opened, private)


def test_the_profiles_of_the_aws_cli(private, s3, folder, tmp_path, monkeypatch):
    forget_keys(monkeypatch)
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = {}\n"
    credentials = keys.format("default", KEY_ID, WRONG) + keys.format("work", KEY_ID, SECRET)
    (tmp_path / "credentials").write_text(credentials)
    (tmp_path / "config").write_text("[profile work]\nregion = eu")
    refusal("SignatureDoesNotMatch", opened, private)
    monkeypatch.setenv("AWS_PROFILE", "typo")
    refusal("no such profile", opened, private)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert_reads(folder, *opened(private))
    (tmp_path / "credentials").write_text(WRONG)
    assert WRONG not in refusal("not a valid INI file", opened, private)


def test_an_instance_role(private, folder, server, monkeypatch):
    forget_keys(monkeypatch)
    keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": ""}
    answers = {
        "/latest/api/token": "token",
        "/latest/meta-data/iam/security-credentials/": "reader",
        "/latest/meta-data/iam/security-credentials/reader": json.dumps(
            keys | {"Expiration": "2999-01-01T00:00:00Z"}
        ),
    }
    server.intercept = lambda request: Reply(200, answers[request.path].encode())
    assert_reads(folder, *opened(private))


def test_the_buckets_region_is_found(server, folder, monkeypatch):
    set_variables(monkeypatch, {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET})
    moved = Reply(301, headers=(("x-amz-bucket-region", "eu-west-4"),))
    server.intercept = lambda r: (
        None if "/eu-west-4/s3/" in r.headers.get("authorization", "") else moved
    )
    assert_reads(folder, *opened("s3://model"))
    server.intercept = lambda request: Reply(301)
    refusal("check AWS_REGION", opened, "s3://model")


def test_cloud_storage_is_pinned_by_generation(server, folder):
    server.validators = ["ETag", "Last-Modified", "x-goog-generation"]
    source, reads = opened("gs://model")
    assert_reads(folder, source, reads)
    assert all(request.path.startswith("/model") for request in server.requests)
    path = max(folder.glob("*.safetensors"))
    shutil.copy2(path, folder / "again").replace(path)
    refusal(r"has changed .*\(generation", list, host_reader(source).stream(reads))


def test_cloud_storage_credentials(server, folder, tmp_path, monkeypatch):
    def guard(request):
        if request.path.startswith("/computeMetadata/"):
            return issued
        allowed = request.headers.get("authorization") == "Bearer right"
        return None if allowed else xml_error(403, "AccessDenied", str(request.headers))

    server.intercept, issued = guard, Reply(404)
    refusal("got no credentials .* GOOGLE_APPLICATION_CREDENTIALS", opened, "gs://model")
    issued = Reply(200, json.dumps({"access_token": "right", "expires_in": 3600}).encode())
    assert_reads(folder, *opened("gs://model"))

    (tmp_path / "application_default_credentials.json").write_text(json.dumps({"type": WRONG}))
    assert WRONG not in refusal("Google credentials cannot be used", opened, "gs://model")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", WRONG)
    assert WRONG not in refusal("was refused .*AccessDenied", opened, "gs://model")
