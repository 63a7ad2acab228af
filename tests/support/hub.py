"""A stand-in for the Hugging Face hub, with one gated model."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

NAME, COMMIT, TOKEN = "acme/gated", "c0ffee" + "0" * 34, "hf_test_token"


def point_at(url, tmp_path, monkeypatch):
    """For this process, in which the hub's client has read its variables already."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@contextlib.contextmanager
def gated_hub(folder, host="127.0.0.1", link=None):
    """Yields its URL, and a list of (file, revision, whether by range) for each download.

    With `link`, it redirects each request for weights to `link(file)`, as the hub does to its CDN.
    """
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if path == f"/api/models/{NAME}":
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
            elif not path.startswith(f"/{NAME}/resolve/"):
                self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
            elif self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.reply(401, headers={"X-Error-Code": "GatedRepo"})
            elif link and path.endswith(".safetensors"):
                revision, file = path.split("/")[-2:]
                downloads.append((file, revision, bool(self.headers["Range"])))
                self.reply(302, headers={"Location": link(file)})
            else:
                self.send_file(*path.split("/")[-2:])

        do_HEAD = do_GET

        def send_file(self, revision, file):
            data, wanted = (folder / file).read_bytes(), self.headers["Range"]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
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
