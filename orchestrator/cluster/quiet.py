"""The settings that keep a Ray started on this machine from contacting anything outside it."""

import os
import secrets
import site
from pathlib import Path

SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even then, Ray reports that they are off. Given no valid URL, it quietly fails to.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    # Use 127.0.0.1, instead of finding an address by routing to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would build the environment again for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Where workers look for a bucket's or web server's credentials.
_UNDER_HOME = {
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "NETRC": ".netrc",
}


def private_home(folder: Path) -> dict[str, str]:
    """Variables that give Ray's processes `folder` as their home, and leave caches where they are.

    Ray's dashboard process asks three cloud metadata servers where it runs, even with the dashboard
    and usage statistics off, unless it finds this file in its home.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    # The cluster gets a token of its own, which Ray would otherwise make with a noisy log line.
    token = folder / ".ray" / "auth_token"
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    (folder / ".aws").symlink_to(Path.home() / ".aws")  # No variable names an SSO login's cache.
    return {
        **{
            name: os.path.expanduser(os.environ.get(name) or f"~/{path}")
            for name, path in _UNDER_HOME.items()
        },
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(folder),
    }
