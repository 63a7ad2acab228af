"""Finds the keywords of a schema that llguidance cannot enforce, to refuse them or leave them out.

llguidance says only that a schema fails. So each keyword is first tried alone. A fault that takes
several keywords, such as a contradiction, is then found by bisection.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from orchestrator.text.grammars.references import Document, Node, in_place
from orchestrator.text.grammars.schemas import KEYWORDS, Rewriting, Site, has_pattern

# Each takes a dozen compilations at most. Past them, the finer keywords are left out together.
_MOST_BISECTIONS = 8
# A trial costs about a millisecond, and these would pass it.
_NOT_TRIED_ALONE = {
    *("properties", "patternProperties", "additionalProperties", "prefixItems", "items"),
    *("additionalItems", "propertyNames", "$ref", "anyOf", "allOf", "oneOf", "const"),
}
# No one keyword is to blame for these. The compiler meets them again, and explains them.
_SIGNS_OF_SIZE = ("too large", "too big", "fuel", "symbols.len()")
_EXPLANATIONS = {
    "Unimplemented keys": "this keyword is not supported",
    "oneOf constraints": (
        "its branches may overlap, and anyOf, or a key with another const in each, would work"
    ),
    "circular references with sibling": "it stands beside a $ref that leads back to it",
}


class SchemaError(Exception):
    """A schema cannot be enforced. The message names the keyword, its place and the cure."""


def enforce(schema: Node, closed: bool, as_object: bool = False) -> Node:
    """A schema for llguidance that allows nothing that this one forbids, or else SchemaError.

    With `closed`, an object that lists its keys and is silent on others gets no others.
    """
    search = _Search(schema, as_object)
    for site, cause in search.faults():
        raise SchemaError(
            f"{site.keyword} at {site.path[:300]}: {cause}. Change or remove that keyword"
        )
    if closed:
        tighter = Rewriting(search.document, as_object, skipped=(), closed=True).schema
        if not _fault_of(tighter):  # It may need keys that it does not list.
            return tighter
    return search.rewriting.schema


def loosen(schema: Node) -> Node:
    """A schema for a tool's arguments, without the keywords that cannot be enforced."""
    search = _Search(schema, as_object=True)
    search.skip_all("oneOf")  # Where its branches do not overlap, that changes nothing.
    for _ in search.faults():
        pass
    return search.rewriting.schema


class _Search:
    """Leaves out keywords until llguidance takes the schema."""

    def __init__(self, schema: Node, as_object: bool) -> None:
        self.document = Document(schema)
        self._as_object = as_object
        self._skipped: set[Site] = set()
        self.rewriting = self._rewrite(self._skipped)

    def skip_all(self, keyword: str) -> None:
        if sites := {site for site in self.rewriting.sites if site.keyword == keyword}:
            self._skipped |= sites
            self.rewriting = self._rewrite(self._skipped)

    def faults(self) -> Iterator[tuple[Site, str]]:
        """Each keyword at fault, and why. In the end `rewriting` has none of them."""
        yield from self.rewriting.faults.items()
        if not _fault_of(self.rewriting.schema):
            return
        for site, node in self.rewriting.sites.items():
            if cause := self._fault_alone(site.keyword, node):
                yield site, cause
                self._skipped.add(site)

        bisections = 0
        while _fault_of((rewriting := self._rewrite(self._skipped)).schema):
            sites = sorted(rewriting.sites.keys() - self._skipped, key=_coarsest_first)
            if not sites:  # Only a union is left, none of whose branches is an object.
                rewriting = Rewriting(Document({}), self._as_object, skipped=())
                break
            first = self._first_at_fault(sites)
            yield sites[first], self._fault_without(sites[first + 1 :])
            bisections += 1
            end = first + 1 if bisections < _MOST_BISECTIONS else None
            self._skipped.update(sites[first:end])
        self.rewriting = rewriting

    def _fault_alone(self, keyword: str, node: Node) -> str:
        value = node[keyword]
        is_plain = (
            keyword.startswith(("min", "max")) and type(value) is int and 0 <= value < 2**31
        ) or (keyword in ("required", "enum") and isinstance(value, list))
        if is_plain or keyword in _NOT_TRIED_ALONE:
            return ""
        alone = {keyword: value}
        if keyword in ("format", "uniqueItems"):  # Whether these count depends on their neighbours.
            alone |= {key: node[key] for key in ("type", "maxItems") if key in node}
            if has_pattern(node):
                alone["pattern"] = ""
        return _fault_of_part(json.dumps(self.document.draft | alone))

    def _first_at_fault(self, sites: list[Site]) -> int:
        """The index of a keyword such that the schema works up to it, and fails with it."""
        indexes = range(len(sites) - 1)
        return bisect_left(indexes, True, key=lambda n: bool(self._fault_without(sites[n + 1 :])))

    def _fault_without(self, sites: list[Site]) -> str:
        return _fault_of(self._rewrite(self._skipped.union(sites)).schema)

    def _rewrite(self, skipped: set[Site]) -> Rewriting:
        return Rewriting(self.document, self._as_object, skipped)


def _coarsest_first(site: Site) -> tuple[int, int, str]:
    return KEYWORDS.index(site.keyword), site.path.count("/"), site.path


@lru_cache(1024)  # The tools of a request often share their patterns.
def _fault_of_part(text: str) -> str:
    """`_fault_of` a part, in JSON. One that nothing satisfies has none: it may be optional."""
    cause = _fault_of(Rewriting(Document(json.loads(text)), as_object=False, skipped=()).schema)
    return "" if cause.startswith("Unsatisfiable") else cause


def _fault_of(schema: Node) -> str:
    """Why a rewritten schema cannot be enforced, or "" if it can."""
    error = LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")
    if not error:
        return "no text can satisfy it, as it never ends" if _has_endless_part(schema) else ""
    # It goes on with an excerpt from a grammar that the user never saw.
    line = cause_line(error.partition("\n   1 |")[0])
    cause = line.partition("JSON schema: ")[2] or line
    if any(sign in cause[:100] for sign in _SIGNS_OF_SIZE):
        return ""
    return next((plain for sign, plain in _EXPLANATIONS.items() if sign in cause), cause[:200])


def cause_line(error: str) -> str:
    """The line of an error of llguidance's that names its cause."""
    lines = [line.strip() for line in error.splitlines()]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (causes or lines or [""])[0]


def _has_endless_part(schema: Node) -> bool:
    """Whether a definition must contain itself. A model that enters it could never finish."""
    definitions = schema["$defs"]
    ending: set[str] = set()
    waiting: dict[str, set[str]] = {}  # Definitions to look at again, by the one that they need.

    def can_end(node: Any, owner: str) -> bool:
        if not isinstance(node, dict):
            return True
        if "$ref" in node and (name := node["$ref"].rpartition("/")[2]) not in ending:
            waiting.setdefault(name, set()).add(owner)
            return False
        for keyword in ("anyOf", "oneOf"):
            branches = [branch for branch in node.get(keyword, ()) if branch is not False]
            if branches and not any(can_end(branch, owner) for branch in branches):
                return False
        return all(can_end(part, owner) for part in _needed_parts(node))

    left = list(definitions)
    while left:
        name = left.pop()
        if name not in ending and can_end(definitions[name], name):
            ending.add(name)
            left += waiting.pop(name, ())
    return len(ending) < len(definitions)


def _needed_parts(node: Node) -> list[Any]:
    """The schemas that every value of this one satisfies, in whole or in some part."""
    parts: list[Any] = in_place(node, "allOf")
    if node.get("type") == "object":
        properties = node.get("properties", {})
        parts += [properties.get(key) for key in node.get("required", ())]
    if node.get("type") == "array" and (count := int(node.get("minItems", 0))):
        items = node.get("items")
        in_order = items if isinstance(items, list) else [*node.get("prefixItems", ()), items]
        parts += in_order[:count]
    return parts
