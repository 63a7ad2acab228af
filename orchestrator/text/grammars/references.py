"""A JSON schema as a document: where each of its parts is, and where its references lead."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

Node = dict[str, Any]  # A schema that is an object.
Schema = Node | bool

_ROOT_URI = "https://schema.invalid/"  # For joining relative references. Nothing is fetched.
_DRAFT = re.compile(r"https?://json-schema\.org/draft(-0[467]|/2019-09|/2020-12)/schema#?")
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


class Document:
    """The objects of one schema, known by their identity."""

    def __init__(self, root: Node) -> None:
        self.root = root
        draft = root.get("$schema")
        is_known = isinstance(draft, str) and _DRAFT.fullmatch(draft)
        self.draft = {"$schema": draft} if is_known else {}
        self._id_keyword = "id" if "draft-04" in str(draft) else "$id"
        self._paths: dict[int, str] = {}
        self._bases: dict[int, str] = {}
        self._by_uri: dict[str, Any] = {_ROOT_URI: root}
        self._index(root, "#", _ROOT_URI, is_schema=True)

    def path_of(self, node: Node) -> str:
        return self._paths.get(id(node), "#")

    def resolve(self, node: Node) -> Schema:
        """The schema that the node's `$ref` names. Raises ValueError if there is none."""
        reference = node["$ref"]
        if not isinstance(reference, str):
            raise ValueError("it must be a string")
        uri, fragment = _locate(self._bases.get(id(node), _ROOT_URI), reference)
        if uri not in self._by_uri:
            raise ValueError(f"the server does not fetch {reference[:200]!r}")
        target = self._by_uri[uri]
        try:
            if fragment and not fragment.startswith("/"):
                target = self._by_uri[f"{uri}#{fragment}"]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            target = None
        if not isinstance(target, dict | bool):
            raise ValueError(f"there is no schema at {reference[:200]!r}")
        return target

    def target_of(self, node: Any) -> Schema | None:
        """The schema that the node's `$ref` names, or None if it has no sound one."""
        if isinstance(node, dict) and "$ref" in node:
            with suppress(ValueError):
                return self.resolve(node)
        return None

    def describing(self, node: Node) -> Iterator[Node]:
        """The node, and all the schemas that it combines to describe the same value."""
        seen = {id(node)}
        left = [node]
        while left:
            yield (part := left.pop())
            for other in (self.target_of(part), *in_place(part, "allOf", "anyOf", "oneOf")):
                if isinstance(other, dict) and id(other) not in seen:
                    seen.add(id(other))
                    left.append(other)

    def _index(self, value: Any, path: str, base: str, is_schema: bool) -> None:
        if isinstance(value, list):
            for number, item in enumerate(value):
                self._index(item, f"{path}/{number}", base, is_schema=True)
        if not isinstance(value, dict):
            return
        if is_schema:
            base = self._note_names(value, base)
        self._paths[id(value)] = path
        self._bases[id(value)] = base
        for key, item in value.items():
            if isinstance(item, dict | list) and not (is_schema and key in _DATA):
                # Cut, or each object below a long key would keep a copy of it.
                step = key if len(key) <= 64 else f"{key[:48]}...{id(item):x}"
                step = step.replace("~", "~0").replace("/", "~1")
                self._index(item, f"{path}/{step}", base, not (is_schema and key in _BY_NAME))

    def _note_names(self, node: Node, base: str) -> str:
        """Returns the URI that the references within the node are relative to."""
        anchor = node.get("$anchor")
        if isinstance(name := node.get(self._id_keyword), str):
            with suppress(ValueError):
                base, fragment = _locate(base, name)
                anchor = fragment or anchor
                self._by_uri.setdefault(base, node)
        if isinstance(anchor, str):
            self._by_uri[f"{base}#{anchor}"] = node
        return base


def in_place(node: Node, *keywords: str) -> list[Node]:
    """The objects that a node lists under these keywords, such as `allOf`."""
    items = (item for keyword in keywords for item in of_type(list, node.get(keyword)))
    return [item for item in items if isinstance(item, dict)]


def of_type(kind: type, value: Any) -> Any:
    """The value, or an empty one if the schema is malformed. llguidance reports that."""
    return value if isinstance(value, kind) else kind()


def _locate(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    return urljoin(base, address) if address else base, unquote(fragment)
