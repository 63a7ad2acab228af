"""The values of a schema's `format`, as keywords that llguidance enforces."""

from typing import Any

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
