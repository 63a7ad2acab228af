"""Varied JSON schemas, and tools."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, next={"$ref": "#/$defs/tree"}) | {"required": ["value"]}

SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "exclusiveMinimum": -30, "maximum": 250, "multipleOf": 7},
    record(ratio={"type": "number", "minimum": 0.25, "maximum": 0.75}),
    {"enum": ["rouge", "青", "🦜", 'a "quoted" \\ one', 3, None]},
    {"const": {"fixed": [1, 2.5, False]}},
    {"type": "string", "minLength": 3, "maxLength": 9},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    {"type": "string", "format": "uuid"},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(a=DIGIT, b=WORD, c={"type": "boolean"}) | {"required": ["b"]},
    record(outer=record(inner=record(leaf={"type": ["null", "boolean"]}))),
    {"type": "array", "items": record(x=DIGIT, y=DIGIT), "minItems": 1, "maxItems": 2},
    {"anyOf": [DIGIT, WORD, record(ok={"type": "boolean"})]},
    {
        "oneOf": [
            record(kind={"const": "cat"}, lives=DIGIT),
            record(kind={"const": "dog"}, name=WORD),
        ]
    },
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    record(**{"größe": DIGIT, "a/b ~": {"type": "object", "maxProperties": 0}}),
]

WEATHER = record(city=WORD, unit={"enum": ["C", "F"]})
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Today's", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "get_time"}},
]
ARGUMENTS = {"get_weather": WEATHER, "get_time": record()}

# Made up for the tests, each with the marks of the family whose format it asks for.
HERMES_TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}] "
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}"
    "</tool_call>{% endfor %}{% endfor %}[assistant]"
)
LLAMA3_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start_header_id|>"
    "{{ m.role }} {{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}<|start_header_id|>assistant"
)
