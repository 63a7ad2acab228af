"""Opening a URL, and checkpoints on web servers and on the hub."""

import base64
import ssl

import pytest
import trustme

from orchestrator.planning.model import inspect_model
from tests.support import hub
from tests.support.checkpoints import edit_json
from tests.support.processes import free_port
from tests.support.range_server import RangeServer, Reply
from tests.workers.checkpoint.remote.reading import assert_reads, opened, refusal
from workers.checkpoint.index import open_source, read_json

SECRET = "hunter2"


def test_a_url_gives_the_model_that_its_folder_does_and_copies_no_weights(url, folder):
    remote, local = inspect_model(f"{url}/"), inspect_model(str(folder))
    assert remote.source.name == url
    assert remote.source.files() == local.source.files()
    assert remote.checkpoint.tensors == local.checkpoint.tensors
    assert remote.config_digest == local.config_digest
    copies = remote.source.fetch("config.json").parent
    assert {path.suffix for path in copies.iterdir()} == {".json"}


def test_small_files_are_never_stale(url, folder):
    (folder / "merges.txt").touch()
    before = open_source(url)
    assert "note" not in read_json(before, "config.json")
    assert before.fetch("merges.txt").read_bytes() == b""
    edit_json(folder / "config.json", note="new")
    edit_json(folder / "generation_config.json", note="new")
    after = open_source(url)
    assert read_json(after, "config.json")["note"] == "new"
    assert not after.fetch("config.json").with_name("merges.txt").exists()
    refusal("generation_config.json has changed", before.fetch, "generation_config.json")


def test_what_is_missing_is_named(server, url, folder):
    refusal(r"/typo has no config.json \(HTTP 404", opened, f"{server.url}/typo")
    refusal("is a file; give the folder", opened, f"{url}/config.json")
    refusal("connection was refused", opened, f"http://127.0.0.1:{free_port()}/model")
    shard = min(folder.glob("*.safetensors"))
    shard.unlink()
    refusal(f"shards that are missing: {shard.name}", opened, url)
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../config.json"})
    refusal("not a valid name", opened, url)
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    refusal("pytorch_model.bin is a pickle", opened, url)


def test_a_server_that_ignores_ranges_is_refused_before_any_weights(server, url):
    server.intercept = lambda request: "whole"
    refusal("ignores Range", opened, url)
    assert {request.path for request in server.requests} == {"/model/config.json"}


def test_redirects_to_signed_links_are_followed_and_not_shown(server, folder):
    def redirect(request):
        if request.path.startswith("/latest/"):
            link = f"{request.path.replace('/latest/', target)}?sig={SECRET}"
            return Reply(302, headers=(("Location", link),))
        return Reply(403, request.query.encode()) if request.path == "/shut" else None

    server.intercept, target = redirect, "/model/"
    assert_reads(folder, *opened(f"{server.url}/latest"))
    target = "/shut?file="
    assert SECRET not in refusal("config.json was refused", opened, f"{server.url}/latest")


def test_a_refusal_means_absence_only_where_nothing_is_said_to_be_absent(server, url, folder):
    server.intercept = lambda r: None if (server.folder / r.path[1:]).exists() else Reply(403)
    assert_reads(folder, *opened(url))
    server.intercept = lambda r: Reply(403) if "generation" in r.path else None
    refusal("access to .*generation_config.json was refused", opened, url)


@pytest.mark.parametrize(
    "model",
    [
        "http://me:{}@HOST/model",
        "http://me:a/{}@HOST/model",
        "http://{}@HOST/model",
        "http://HOST/model?sig={}",
        "http://HOST/model#{}",
        "s3://id:{}/b@model/model",
        "gs://model/model?key={}",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(server, model):
    model = model.format(SECRET).replace("HOST", server.url.removeprefix("http://"))
    assert SECRET not in refusal("/model without a login", open_source, model)
    assert server.requests == []


@pytest.mark.parametrize(
    "model", ["ftp://127.0.0.1/a", "s3://", "gs://b//a", "http://", "http://[/a", "hf://a/b/c"]
)
def test_a_malformed_url_gets_the_forms_that_work(model):
    refusal("it must be .* s3://BUCKET/FOLDER", open_source, model)


def test_https_with_a_private_authority_and_a_login(folder, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    login = f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"
    with RangeServer(tmp_path, tls=tls) as server:
        server.intercept = lambda r: None if r.headers.get("authorization") == login else Reply(401)
        url = f"{server.url}/model"
        refusal("certificate is not trusted", opened, url)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        (tmp_path / "netrc").write_text(f"default login me password {SECRET}")
        refusal("HTTP 401.*netrc", opened, url)
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me {SECRET}")
        assert SECRET not in refusal("not a valid netrc", opened, url)
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}")
        assert_reads(folder, *opened(url))


@pytest.fixture
def on_the_hub(server, folder, tmp_path, monkeypatch):
    """Yields what the hub was asked for. A link works until `server.requests` is cleared."""
    valid = []

    def link(file):
        valid.append((server.requests, f"Signature={SECRET}%2F{len(valid)}~"))
        return f"{server.url}/model/{file}?{valid[-1][1]}"

    def check(request):
        fresh = any(log is server.requests and query == request.query for log, query in valid)
        return None if fresh else Reply(403, request.query.encode())

    server.intercept = check
    with hub.gated_hub(folder, link=link) as (url, downloads):
        hub.point_at(url, tmp_path, monkeypatch)
        yield downloads


def test_the_hub_streams_one_commit_through_links_that_expire(on_the_hub, server, folder, tmp_path):
    source, reads = opened(f"hf://{hub.NAME}")
    assert_reads(folder, source, reads)
    shards = [path.name for path in folder.glob("*.safetensors")]
    of_weights = sorted(download for download in on_the_hub if download[0] in shards)
    assert of_weights == sorted([(shard, hub.COMMIT, False) for shard in shards] * 2)
    assert not any("authorization" in request.headers for request in server.requests)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert hub.TOKEN not in repr(source)

    server.forget()
    assert source.read_start(shards[0], 99)[0] == (folder / shards[0]).read_bytes()[:99]
    assert len(server.requests) == 2

    server.intercept = lambda request: Reply(403, request.query.encode())
    assert SECRET not in refusal(f"hf://{hub.NAME}/.* refused", source.read_start, shards[0], 9)


def test_the_hub_needs_the_token(on_the_hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    refusal("is gated", opened, f"hf://{hub.NAME}")
