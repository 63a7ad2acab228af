"""A user's application whose modules have the names of our packages."""

NAMES = ("orchestrator", "sliceway", "workers")
_FILES = {"packages": "{}/__init__.py", "modules": "{}.py", "plain folders": "{}/tasks.py"}


def write_application(folder, kind="packages", names=NAMES):
    for name in names:
        path = folder / _FILES[kind].format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("QUEUE = 'the application'\n")
    return folder
