"""A real S3 server on loopback, which checks signatures: SeaweedFS."""

import contextlib
import json
import os
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

from tests.deploy.programs import daemon
from tests.support.processes import free_ports

KEY_ID, SECRET = "AKIDSLICEWAYTESTS", "correct/horse+battery"
BUCKET = "models"
PUBLIC = "public"  # Anyone may read what is in this folder of it.
_DIRECT = build_opener(ProxyHandler({}))
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")
]
_IDENTITIES = [
    {
        "name": "reader",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Read", "List"],
    },
    {"name": "anonymous", "actions": [f"Read:{BUCKET}/{PUBLIC}/*"]},
]


def cloudless(home, nowhere):
    """Variables that hide the user's own credentials, and send every cloud's calls to `nowhere`."""
    theirs = [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "RUNAI_"))]
    address = nowhere.partition("://")[2]
    return dict.fromkeys(theirs) | {
        "AWS_CONFIG_FILE": str(home / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / "credentials"),
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": nowhere,
        "AWS_ENDPOINT_URL": nowhere,
        "AWS_ENDPOINT_URL_SSO": nowhere,
        "AWS_ENDPOINT_URL_SSO_OIDC": nowhere,
        "AWS_ENDPOINT_URL_STS": nowhere,
        "AWS_METADATA_ENDPOINT": nowhere,
        "CLOUDSDK_CONFIG": str(home),
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_IP": address,
        "GCE_METADATA_ROOT": address,
        "GOOGLE_BASE_URL": nowhere,
        "NETRC": str(home / "netrc"),
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def set_variables(monkeypatch, variables):
    """Those that are None are removed."""
    for name, value in variables.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, str(value))


class S3:
    def __init__(self, url, filer_url):
        self.url, self._filer_url = url, filer_url
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def put(self, key, data):
        """Through the filer, which keeps the bytes itself: new volumes take no writes for 15 s."""
        url = f"{self._filer_url}/buckets/{BUCKET}/{quote(key)}"
        headers = {"Content-Type": "application/octet-stream"}
        _DIRECT.open(Request(url, data, headers, method="PUT"), timeout=30).close()

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"


@contextlib.contextmanager
def seaweed(folder):
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    (folder / "identities.json").write_text(json.dumps({"identities": _IDENTITIES}))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "filer.saveToFilerLimit": 4 << 20,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "identities.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    server = S3(*(f"http://127.0.0.1:{ports[name]}" for name in ("s3.port", "filer.port")))

    def is_ready():
        server.put(f"{PUBLIC}/ready", b"yes")
        with _DIRECT.open(f"{server.url}/{BUCKET}/{PUBLIC}/ready", timeout=30) as reply:
            return reply.read() == b"yes"

    try:
        with daemon("weed", flags, folder, is_ready, "server"):
            yield server
    finally:
        for name, port in ports.items():  # No flag moves these.
            part = name.partition(".")[0]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)
