"""The way into each of Sliceway's processes, under a name that no user's module has.

`workers` and `orchestrator` are common names, and Ray puts a job's working folder first on the
import path of the command and of every actor. Importing this package makes our top-level names
mean the packages that lie beside it. The import path stays as it is, for all other modules.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGES = ("orchestrator", "sliceway", "workers")
_ROOT = Path(__file__).absolute().parent.parent
_CURE = "rename it, or move it into a package of your own"


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules as a program, as `python -m` would."""
    return [sys.executable, "-P", "-m", __name__, module, *arguments]


def hidden_modules() -> list[str]:
    """A sentence for each of the user's modules that cannot be imported, because of its name."""
    return [
        f"{place} cannot be imported beside Sliceway, which has a package called {name!r} too. If "
        f"this program needs it, {_CURE}."
        for name in _PACKAGES
        for place in _namesakes(name)
    ]


def _namesakes(name: str) -> list[str]:
    """The modules of that name which come before ours on the import path."""
    places = []
    for folder in sys.path:
        if Path(folder).resolve() == _ROOT.resolve():
            break
        spec = PathFinder.find_spec(name, [folder])
        if spec is None or _is_ours(name, spec.origin):
            continue
        if spec.origin is not None:
            places.append(spec.origin)
        elif any(Path(folder, name).glob("*.py")):  # A folder of other files is no clash.
            places.append(str(Path(folder, name)))
    return places


def _is_ours(name: str, file: str | None) -> bool:
    return file is not None and Path(file).resolve() == (_ROOT / name / "__init__.py").resolve()


class _OwnPackageFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in _PACKAGES else None


def _claim_names() -> None:
    for name in ("orchestrator", "workers"):  # The SDK may have come from its own wheel.
        module = sys.modules.get(name)
        if module is not None and not _is_ours(name, file := getattr(module, "__file__", None)):
            place = file or ", ".join(getattr(module, "__path__", ()))
            raise ImportError(
                f"Sliceway needs the name {name!r} for its own package, {_ROOT / name}, but this "
                f"program has already imported {place} by that name: {_CURE}.",
                name=name,
            )
    sys.meta_path.insert(0, _OwnPackageFinder)


_claim_names()
