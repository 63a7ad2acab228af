"""Checks at start that a library still has the private names that we use.

A library may drop them in any release. Without the check, that would show only at the first use,
perhaps during a recovery; or not at all, for a name that we assign to.
"""

import pkgutil
from collections.abc import Iterable
from importlib.metadata import version

from workers.errors import ServingError

# The releases that are tested. pyproject.toml declares the same.
SUPPORTED = {"jax": "==0.10.2", "ray": ">=2.61,<2.62"}

# All are used in workers/runtime/host.py. Ray's are in orchestrator/cluster/ray_internals.py.
JAX_NAMES = (
    "jax._src.distributed:global_state.client",
    "jax._src.distributed:global_state.process_id",
    "jax._src.xla_bridge:make_cpu_client",
    "jax._src.xla_bridge:register_backend_factory",
    "jaxlib._jax:make_gloo_tcp_collectives",
)


def require_names(library: str, names: Iterable[str]) -> None:
    """Raises `ServingError` unless each name, written as "module:attribute", exists."""
    pkgutil.resolve_name(library)  # A library that cannot be imported at all has its own error.
    missing = [name.replace(":", ".") for name in names if not _exists(name)]
    if missing:
        raise ServingError(
            f"the installed {library} {version(library)} lacks {', '.join(missing)}, which "
            f"Sliceway uses. Install '{library}{SUPPORTED[library]}' on every host."
        )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
