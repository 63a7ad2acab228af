"""A stand-in for the Hugging Face hub, with one gated model."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

from tests.support.range_server import Request

NAME, COMMIT, TOKEN = "acme/gated", "c0ffee" + "0" * 34, "hf_test_token"


def point_at(url, tmp_path, monkeypatch):
    """For this process, in which the hub's client has read its variables already."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@contextlib.contextmanager
def gated_hub(folder, host="127.0.0.1", link=None, refs=None, intercept=None):
    """Yields its URL, and a list of (file, revision, whether by range) for each download.

    With `link`, it redirects each request for weights to `link(file)`, as the hub does to its CDN.
    `refs` has the (commit, folder) of each revision but main. `intercept(request)` may give a
    `Reply` to send instead, or "reset".
    """
    downloads = []

    def find(revision):
        known = {"main": (COMMIT, folder), **(refs or {})}
        commits = {commit: (commit, files) for commit, files in known.values()}
        return (known | commits).get(unquote(revision))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            headers = {name.lower(): value for name, value in self.headers.items()}
            fault = intercept and intercept(Request(self.command, path, query, headers))
            if fault == "reset":
                self.connection.shutdown(socket.SHUT_RDWR)
            elif fault:
                self.reply(fault.status, fault.body, dict(fault.headers))
            elif lookup := re.fullmatch(f"/api/models/{NAME}(?:/revision/(.+))?", path):
                self.send_listing(find(lookup[1] or "main"))
            elif not (wanted := re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", path)):
                self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
            elif self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.reply(401, headers={"X-Error-Code": "GatedRepo"})
            elif link and path.endswith(".safetensors"):
                downloads.append((wanted[2], wanted[1], bool(self.headers["Range"])))
                self.reply(302, headers={"Location": link(wanted[2])})
            else:
                self.send_file(wanted[1], unquote(wanted[2]))

        do_HEAD = do_GET

        def send_listing(self, found):
            if found is None:
                return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            commit, root = found
            paths = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
            files = [{"rfilename": str(path)} for path in paths]
            self.reply(200, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode())

        def send_file(self, revision, file):
            if (found := find(revision)) is None:
                return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            commit, root = found
            data, wanted = (root / file).read_bytes(), self.headers["Range"]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            if self.command == "GET":
                downloads.append((file, revision, bool(wanted)))
            if not wanted:
                return self.reply(200, data, headers)
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            part = data[first : last + 1]
            headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
            self.reply(206, part, headers)

        def reply(self, code, body=b"", headers=None):
            self.send_response(code)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", downloads
        finally:
            server.shutdown()
