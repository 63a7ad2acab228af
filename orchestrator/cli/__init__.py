"""The `sliceway` command. This module sets what libraries read when they are imported."""

import os


def absolute(folder: str) -> str:
    """Workers run in another directory than we do. A bucket's URL is left as it is."""
    return folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))


# Ray forks only to start other programs, for which gRPC's fork handlers just log a line each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
for _name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
    if os.environ.get(_name):
        os.environ[_name] = absolute(os.environ[_name])
