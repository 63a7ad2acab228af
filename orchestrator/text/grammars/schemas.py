"""Rewrites a JSON schema into one that llguidance can enforce, and that allows nothing more.

The result has only the keywords that constrain a value, and all its references lead to one flat
`$defs`. A definition is written once for each demand that is made of it, since llguidance cannot
put keywords beside a reference that is part of a cycle.
"""

import json
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from orchestrator.text.grammars.references import Document, Node, Schema, in_place, of_type

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_TEXT = rf"(?:[A-Za-z0-9._~!$&'()*+,;=@/-]|%{_HEX}{{2}})"

# llguidance's own allow the year 0, February 29 in any year and second 60, which parsers refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_HOUR_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_HOUR_MINUTE})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def _ipv4_network() -> str:
    """The pattern of an address whose bits past the prefix are zero, and the prefix's length."""

    def octet(bits: int) -> str:
        if bits >= 8:
            return _OCTET
        return f"(?:{'|'.join(map(str, range(0, 256, 256 >> max(bits, 0))))})"

    networks = (r"\.".join(octet(n - 8 * i) for i in range(4)) + f"/{n}" for n in range(33))
    return "|".join(networks)


# Each matches a whole string. Most are names that pydantic writes.
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipv4": rf"(?:{_OCTET}\.){{3}}{_OCTET}",
    "ipv4interface": rf"(?:{_OCTET}\.){{3}}{_OCTET}(?:/(?:3[0-2]|[12]?[0-9]))?",
    "ipv4network": _ipv4_network(),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    **dict.fromkeys(("path", "file-path", "directory-path"), r"[^\x00]+"),
}
_OF_LLGUIDANCE = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
# Each allows most of what the format does, and nothing else.
_SCHEMAS: dict[str, dict[str, Any]] = {
    "binary": {},
    "password": {},
    "idn-email": {"format": "email"},
    "name-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "url": {"format": "uri"},
    "multi-host-uri": {"format": "uri"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "uri-reference": {
        "anyOf": [
            {"format": "uri"},
            {"pattern": rf"^{_URI_TEXT}*(?:\?{_URI_TEXT}*)?(?:#{_URI_TEXT}*)?$"},
        ]
    },
}


def whole_match(pattern: str) -> str:
    return f"^(?:{pattern})$"


def format_schema(name: str, has_pattern: bool) -> dict[str, Any]:
    """The schema that stands for a format. llguidance refuses one that is unknown here too.

    zod gives its own formats a name, such as `cuid2`, and a pattern that defines them.
    """
    if has_pattern:
        return {"format": name} if name in _OF_LLGUIDANCE else {}
    if name in PATTERNS:
        return {"pattern": whole_match(PATTERNS[name])}
    return _SCHEMAS.get(name, {"format": name})


# Those that constrain a value, from the ones that give it its shape to the finest.
KEYWORDS = (
    *("type", "properties", "prefixItems", "items", "additionalItems", "$ref", "anyOf", "allOf"),
    *("required", "patternProperties", "additionalProperties", "propertyNames", "const", "enum"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format"),
    *("pattern", "oneOf"),
    # llguidance refuses these, unless the schema's draft does not have them.
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_KNOWN = frozenset(KEYWORDS)
_UNIONS = ("anyOf", "oneOf")
_COMBINING = (*_UNIONS, "allOf", "$ref")
_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "propertyNames"}
# Without the first, the second would also apply to what the first covers.
_GOES_WITH = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_BOUND = 2**63 - 1024  # llguidance holds bounds as doubles, and then as 64-bit integers.
_LARGEST_EXACT = 2**53
_DEEPEST_UNION = 16  # Unions and references, one within the other, that are searched for a tag.

_Listing = dict[str, set[str]]  # The values, in JSON, that each of an object's keys may have.


class Site(NamedTuple):
    """A keyword of the client's schema. The path is a JSON pointer to the object that has it."""

    path: str
    keyword: str


@dataclass(frozen=True)
class _Demand:
    """What is asked of a schema by those around it."""

    closed: bool  # An object that lists its keys and is silent on others gets no others.
    as_object: bool = False
    tags: frozenset[str] = frozenset()  # Keys that it must have.
    # Set if it is one of several that list an object's keys, to the keys that more than one lists.
    shared_keys: frozenset[str] | None = None


class Rewriting:
    """One rewriting of a schema, as if it lacked the `skipped` keywords.

    A `oneOf` that is skipped becomes an `anyOf`. With `closed`, all do: closing hides overlaps from
    llguidance, so it must first have accepted the schema without.
    """

    def __init__(
        self, document: Document, as_object: bool, skipped: Container[Site], closed: bool = False
    ) -> None:
        self._document = document
        self._skipped = skipped
        self._closed = closed
        self._names: dict[tuple[int, _Demand], str] = {}
        self._pending: list[tuple[str, Schema, _Demand]] = []
        self._tag_values: dict[int, _Listing] = {}
        self.sites: dict[Site, Node] = {}  # Each keyword met, with its object.
        self.faults: dict[Site, str] = {}  # Those that were left out, and why.

        root = self._rewrite(document.root, _Demand(closed, as_object))
        definitions = {}
        while self._pending:
            name, target, demand = self._pending.pop()
            definitions[name] = self._rewrite(target, demand)
        self.schema: Node = root if isinstance(root, dict) else {"allOf": [root]}
        self.schema |= document.draft | {"$defs": definitions}

    def _rewrite(self, node: Any, demand: _Demand) -> Any:
        if isinstance(node, bool):
            if not (node and demand.as_object):
                return node
            node = {}
        kept = self._keywords(node)
        if "not" in kept and kept["not"] in (True, {}):
            return False
        if demand.as_object:
            if node is not self._document.root and "object" not in _types(kept, ["object"]):
                return False
            kept["type"] = "object"

        combining = [keyword for keyword in _COMBINING if keyword in kept]
        is_alone = len(combining) == 1
        if combining == ["allOf"]:
            is_alone = len(of_type(list, kept["allOf"])) == 1
        only_hands_on = is_alone and kept.keys() <= {*combining, "type"}
        if only_hands_on and _types(kept, ["object"]) == ["object"]:
            inner = replace(demand, as_object=kept.pop("type", None) is not None)
            return self._rewrite_keywords(node, kept, inner) or self._rewrite(True, inner)

        inner, closing = self._close(node, kept, demand, is_alone)
        written = self._rewrite_keywords(node, kept, inner)
        if demand.tags and isinstance(required := written.get("required", []), list):
            written["required"] = required + [t for t in sorted(demand.tags) if t not in required]
        return _with_all(written, closing)

    def _keywords(self, node: Node) -> Node:
        path = self._document.path_of(node)
        kept = {keyword: value for keyword, value in node.items() if keyword in _KNOWN}
        for keyword in list(kept):
            site = Site(path, keyword)
            self.sites[site] = node
            if site in self._skipped and keyword != "oneOf":
                kept.pop(keyword, None)
                kept.pop(_GOES_WITH.get(keyword, keyword), None)
        if kept.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            kept.pop("uniqueItems", None)
        return kept

    def _close(
        self, node: Node, kept: Node, demand: _Demand, is_alone: bool
    ) -> tuple[_Demand, list[Node]]:
        """The demand on the schemas that a node combines, and the schema that closes it, if any."""
        inner = _Demand(demand.closed, shared_keys=demand.shared_keys)
        if not demand.closed or demand.shared_keys is not None:
            return inner, []
        if is_alone and not kept.keys() & {"properties", "required", *_ON_OTHER_KEYS}:
            return inner, []
        parts = list(self._document.describing(node))
        listed: dict[str, bool] = {}  # Whether more than one part has it.
        for part in parts:
            for key in of_type(dict, part.get("properties")):
                listed[key] = key in listed
        inner = replace(inner, shared_keys=frozenset(key for key in listed if listed[key]))
        is_open = any(
            part[keyword] is not False for part in parts for keyword in part.keys() & _ON_OTHER_KEYS
        )
        if is_open or not any("properties" in part for part in parts):
            return inner, []
        required = [key for part in parts for key in of_type(list, part.get("required"))]
        closing = _only_keys([*listed, *required])
        if len(parts) > 1 or closing["properties"].keys() != listed.keys():
            return inner, [closing]
        kept["additionalProperties"] = False  # The same, and cheaper to compile.
        return inner, []

    def _rewrite_keywords(self, node: Node, kept: Node, inner: _Demand) -> Node:
        """Rewrites the kept keywords. `inner` is the demand on the schemas that they combine."""
        written: Node = {}
        further: list[Node] = []
        for keyword, value in kept.items():
            site = Site(self._document.path_of(node), keyword)
            try:
                match keyword, value:
                    case "oneOf", _:
                        union = self._one_of(site, value, inner)
                        if "anyOf" in kept:
                            further.append(union)
                        else:
                            written |= union
                    case "$ref", _:
                        written[keyword] = self._refer(self._document.resolve(node), inner)
                    case "propertyNames", _:
                        further += self._key_schemas(value)
                    case "format", str() if "string" in _types(kept, ["string"]):
                        further.append(format_schema(value, has_pattern(kept)))
                    case _:
                        written[keyword] = self._rewrite_value(site, value, inner)
            except ValueError as error:
                self.faults[site] = str(error)
        return _with_all(written, further)

    def _rewrite_value(self, site: Site, value: Any, inner: _Demand) -> Any:
        within = _Demand(inner.closed)
        match site.keyword, value:
            case "properties" | "patternProperties", dict():
                # Closing one description of a key would shut out what the other adds.
                shared = inner.shared_keys or ()
                left_open = _Demand(closed=False)
                return {
                    key: self._rewrite_part(site, each, left_open if key in shared else within)
                    for key, each in value.items()
                }
            case "items" | "prefixItems", list():
                return [self._rewrite_part(site, each, within) for each in value]
            case "items" | "additionalItems" | "additionalProperties", _:
                return self._rewrite_part(site, value, within)
            case "anyOf" | "allOf", list():
                return [self._rewrite_part(site, each, inner) for each in value]
        return _plain_value(site.keyword, value)

    def _rewrite_part(self, site: Site, part: Any, demand: _Demand) -> Any:
        if not isinstance(part, dict | bool):
            self.faults[site] = f"a schema must be an object, not {json.dumps(part)[:100]}"
            part = True
        return self._rewrite(part, demand)

    def _refer(self, target: Schema, demand: _Demand) -> str:
        key = id(target), demand
        if key not in self._names:
            self._names[key] = name = str(len(self._names))
            self._pending.append((name, target, demand))
        return f"#/$defs/{self._names[key]}"

    def _one_of(self, site: Site, branches: Any, demand: _Demand) -> Node:
        """Rewrites a `oneOf`, as an `anyOf` if a tag tells its branches apart."""
        if not isinstance(branches, list):
            raise ValueError("it must be an array")
        objects = [each for each in branches if not _is_scalar(each)]
        scalars = [
            each["type"].replace("integer", "number") for each in branches if _is_scalar(each)
        ]
        tag = self._find_tag(objects) if len(set(scalars)) == len(scalars) else None
        if tag is None:
            keyword = "anyOf" if self._closed or site in self._skipped else "oneOf"
            return {keyword: [self._rewrite_part(site, each, demand) for each in branches]}
        tagged = replace(demand, as_object=True, tags=demand.tags | {tag})
        return {"anyOf": [self._rewrite(b, demand if _is_scalar(b) else tagged) for b in branches]}

    def _find_tag(self, branches: list[Any]) -> str | None:
        """A key for which each branch lists its values, with no value in two of them."""
        listings = [self._listed_values(branch, _DEEPEST_UNION) for branch in branches]
        for key in _common_keys(listings) if len(listings) > 1 else ():
            values = [value for listing in listings for value in listing[key]]
            if len(set(values)) == len(values):
                return key
        return None

    def _listed_values(self, node: Any, depth: int) -> _Listing:
        """For each key that a schema holds to `const` or `enum`, all the values that it allows."""
        if not isinstance(node, dict) or not depth:
            return {}
        if id(node) in self._tag_values:
            return self._tag_values[id(node)]
        found: _Listing = {}
        for part in (self._document.target_of(node), *in_place(node, "allOf")):
            found |= self._listed_values(part, depth - 1)
        for keyword in _UNIONS:
            listings = [self._listed_values(b, depth - 1) for b in of_type(list, node.get(keyword))]
            for key in _common_keys(listings):
                found[key] = set().union(*(listing[key] for listing in listings))
        for key, schema in of_type(dict, node.get("properties")).items():
            for part in (schema, self._document.target_of(schema)):
                values = _enumerated(part)
                if values and all(isinstance(v, str | int | None) for v in values):
                    found[key] = set(map(json.dumps, values))
        self._tag_values[id(node)] = found
        return found

    def _key_schemas(self, names: Any) -> list[Node]:
        """What `propertyNames` says, as schemas that allow only those keys."""
        if isinstance(names, bool):
            return [] if names else [_only_keys([])]
        parts = (names, self._document.target_of(names))
        rules = [rule for part in parts if isinstance(part, dict) for rule in _key_rules(part)]
        if "$ref" in of_type(dict, parts[1]) or ("$ref" in of_type(dict, names) and not parts[1]):
            raise ValueError("its $ref must lead straight to a schema for the keys")
        if sum("patternProperties" in rule for rule in rules) > 1:
            raise ValueError("it may have a pattern, a format or lengths, but only one of these")
        return rules


def _key_rules(names: Node) -> Iterator[Node]:
    usable = {"type", "const", "enum", "pattern", "format", "minLength", "maxLength", "$ref"}
    if others := names.keys() & _KNOWN - usable:
        raise ValueError(f"keys cannot be held to {min(others)}")
    if "string" not in _types(names, ["string"]):
        yield _only_keys([])
    if (listed := _enumerated(names)) is not None:
        yield _only_keys(listed)
    if "pattern" in names:  # Beside a format, it is zod's definition of that format.
        yield _only_keys_matching(str(names["pattern"]))
    elif "format" in names:
        if (pattern := PATTERNS.get(str(names["format"]))) is None:
            raise ValueError(f"keys cannot be held to the format {names['format']!s:.100}")
        yield _only_keys_matching(whole_match(pattern))
    if names.keys() & {"minLength", "maxLength"}:
        lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        yield _only_keys_matching(rf"^[\s\S]{{{lengths}}}$")


def _only_keys(keys: list[Any]) -> Node:
    allowed = {key: True for key in keys if isinstance(key, str)}
    return {"properties": allowed, "additionalProperties": False}


def _only_keys_matching(pattern: str) -> Node:
    return {"patternProperties": {pattern: True}, "additionalProperties": False}


def _with_all(schema: Node, others: list[Node]) -> Node:
    """The schema and then the others: llguidance writes keys in the order it meets them."""
    others = [other for other in others if other]
    if not others:
        return schema
    if len(others) == 1 and others[0].keys() <= {"pattern", "format"} - schema.keys():
        return schema | others[0]
    if "allOf" in schema:
        return {"allOf": [schema, *others]}
    return schema | {"allOf": others}


def _plain_value(keyword: str, value: Any) -> Any:
    """Keeps numbers within what llguidance can write exactly."""
    if keyword in _BOUNDS and isinstance(value, int | float) and abs(value) > _LARGEST_BOUND:
        if value * _BOUNDS[keyword] < 0:
            raise ValueError("numbers of 2^63 or more cannot be written")
        return _BOUNDS[keyword] * _LARGEST_BOUND
    if keyword in ("const", "enum") and _has_inexact_number(value):
        raise ValueError("numbers above 2^53 cannot be written exactly")
    return value


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT


def _enumerated(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _types(schema: Node, default: list[str]) -> list[Any]:
    types = schema.get("type", default)
    return types if isinstance(types, list) else [types]


def _is_scalar(schema: Any) -> bool:
    kinds = ("null", "boolean", "integer", "number", "string")
    return isinstance(schema, dict) and schema.get("type") in kinds


def has_pattern(node: Node) -> bool:
    return any("pattern" in part for part in (node, *in_place(node, "allOf")))


def _common_keys(listings: list[_Listing]) -> list[str]:
    return [key for first in listings[:1] for key in first if all(key in each for each in listings)]
