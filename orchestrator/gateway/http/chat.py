"""/v1/chat/completions"""

from typing import Any

from orchestrator import limits
from orchestrator.frontend.generation import Generator
from orchestrator.gateway.http import protocol
from orchestrator.gateway.http.exchange import ChoiceWriter, Endpoint, Job
from orchestrator.gateway.http.protocol import BadRequest, Body, Delivery, Json
from orchestrator.text.chat_messages import VALUES_PER_PART, ValueCounter, check_length
from sliceway.requests import chat_message, options_message
from sliceway.results import call_as_json
from sliceway.v1 import inference_pb2 as pb


def _read(body: Body, generator: Generator) -> Job:
    delivery = Delivery(body)
    options = protocol.read_options(body)
    messages = body.need("messages", list[Any])
    limits.check("the number of messages", len(messages), limits.CHAT_MESSAGES)
    _check_size(messages)
    options["max_tokens"] = body.take("max_completion_tokens", int, body.take("max_tokens", int))
    top = body.take("top_logprobs", int, 0)
    if body.take("logprobs", bool, False):
        options["logprobs"] = top
    elif top:
        raise BadRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    options["tools"] = tools = body.take("tools", list[Any], [])
    limits.check("the number of tools", len(tools), limits.TOOLS)
    options["tool_choice"] = body.take("tool_choice", str | dict[str, Any])
    options["parallel_tool_calls"] = body.take("parallel_tool_calls", bool)
    options["chat_template_kwargs"] = body.take("chat_template_kwargs", dict[str, Any])
    options["add_generation_prompt"] = body.take("add_generation_prompt", bool)
    options["continue_final_message"] = body.take("continue_final_message", bool)
    if body.take("add_special_tokens", bool, False):
        raise BadRequest("a chat's template adds its own special tokens", "add_special_tokens")
    body.finish()
    asked = options_message(options)
    return Job(delivery, [chat_message(messages, options)], asked)


def _check_size(messages: list[Any]) -> None:
    """Refuses too much before it is copied, which holds up all threads."""
    values = [
        m.get(key) for m in messages if isinstance(m, dict) for key in ("content", "tool_calls")
    ]
    check_length(sum(len(each) for each in values if isinstance(each, str)))
    count = sum(len(each) for each in values if isinstance(each, list))
    ValueCounter("the messages").add(VALUES_PER_PART * count)


class _Writer(ChoiceWriter):
    _begun = False

    def own_fields(self, output: pb.Output) -> Json:
        logprobs = None
        if self.job.options.HasField("logprobs"):
            content = [
                protocol.encoded(
                    self._token(entry) | {"top_logprobs": list(map(self._token, entry.top))}
                )
                for entry in output.logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        if self.job.delivery.stream:
            return {"delta": self._delta(output), "logprobs": logprobs}
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        if output.tool_calls:
            message["content"] = output.text or None
            message["tool_calls"] = [call_as_json(call) for call in output.tool_calls]
        return {"message": message, "logprobs": logprobs}

    def _delta(self, output: pb.Output) -> Json:
        delta: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        if output.tool_calls:
            delta["tool_calls"] = [
                {"index": part.index}
                | (call_as_json(part) if part.id else {"function": {"arguments": part.arguments}})
                for part in output.tool_calls
            ]
        if output.text or not output.tool_calls:
            delta["content"] = output.text
        return delta

    def _token(self, entry: pb.TokenLogprobs | pb.Candidate) -> Json:
        data = self.generator.token_bytes(entry.token_id)
        return {
            "token": protocol.token_name(data),
            "logprob": protocol.finite(entry.logprob),
            "bytes": list(data),
        }


CHAT = Endpoint("chatcmpl", "chat.completion", "chat.completion.chunk", _read, _Writer)
