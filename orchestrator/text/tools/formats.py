"""The ways in which models write a call. Each is a JSON object with a name and arguments."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    opening: str  # Without one, calls can only begin the output.
    closing: str
    separator: str  # Between two calls.
    arguments_key: str


HERMES = CallFormat("<tool_call>", "</tool_call>", "\n", "arguments")
LLAMA3 = CallFormat("", "", "; ", "parameters")
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3}  # By vLLM's names.

THINK, END_THINK = "<think>", "</think>"
# At the start of a turn, with no tag after it. Text after it is from a message that is continued.
_OPEN_THOUGHT = re.compile(rf"{THINK}\s*\Z|[>\]\n]{THINK}[^<\[]*\Z")


def opens_thought(prompt_tail: str) -> bool:
    """Whether a prompt that ends in this text has begun a thought for the model to go on with."""
    return bool(_OPEN_THOUGHT.search(prompt_tail))


def knows_tools(template: str) -> bool:
    """Whether a chat template reads the variable, as opposed to just having the word in it."""
    return bool(re.search(r"\{[%{](?:(?![%}]\}).)*?\btools\b", template, re.DOTALL))


def detect_format(template: str) -> CallFormat | None:
    if not knows_tools(template):
        return HERMES  # We describe the tools ourselves, and ask for this.
    if HERMES.opening in template:
        # Some models put XML, not JSON, between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA3 if "<|start_header_id|>" in template else None
