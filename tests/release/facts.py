"""The records of releases, and the rule by which today's facts are compared with them.

Facts are a JSON object. Today's may have more keys in any object, and more items in any list. A
list under the key `requires` is the exception: it names what a caller must give, so it may only
shrink. Anything else must be equal, so a sequence whose order matters is written as text.
"""

import json
from pathlib import Path

RECORDS = Path(__file__).parent / "records"
RELEASES = sorted(path for path in RECORDS.glob("*") if path.is_dir())


def save(path, facts):
    """Writes a line for each key, so that two releases can be compared with `diff`."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(path):
    return json.loads(path.read_text())


def breaks(released, current, where=()):
    """A sentence for each released fact that does not hold any more."""
    place = ": ".join(where)
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from breaks(value, current[key], (*where, key))
            else:
                yield f"{': '.join((*where, key))} is gone"
    elif isinstance(released, list) and isinstance(current, list):
        if where[-1] == "requires":
            yield from (f"{place} {item!r} too" for item in current if item not in released)
        else:
            yield from (f"{place}: {item!r} is gone" for item in released if item not in current)
    elif released != current or isinstance(released, bool) != isinstance(current, bool):
        yield f"{place} was {released!r}, and is {current!r}"


def assert_kept(record, current):
    released = load(record)
    assert released, f"{record} is empty"
    found = list(breaks(released, json.loads(json.dumps(current))))
    assert not found, "\n".join([f"This breaks {record.relative_to(RECORDS)}:", *found])


def shape(*documents):
    """The JSON types found at each path of the documents, such as {".workers[].pid": "int"}."""
    types = {}

    def walk(value, path):
        types.setdefault(path or ".", set()).add("null" if value is None else type(value).__name__)
        if isinstance(value, dict):
            for key, item in value.items():
                walk(item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                walk(item, f"{path}[]")

    for document in documents:
        walk(document, "")
    return {path: " or ".join(sorted(names)) for path, names in types.items()}
