"""Facts about a running server: its identity, answers, routes, metrics and commands' JSON."""

import contextlib
import http.client
import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from sliceway import SlicewayError
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceStub
from tests.release.facts import shape
from tests.support import web
from tests.support.processes import Server, run, wait_until

KEY, ADMIN_KEY = "key-of-clients", "key-of-admins"
KEYS = {"SLICEWAY_API_KEY": KEY, "SLICEWAY_ADMIN_KEY": ADMIN_KEY}
_BEARER = {"authorization": f"Bearer {KEY}"}

_PROMPT = "In the winter"
_CHAT = [{"role": "user", "content": "Hello there"}]
_A = 3 + ord("a")
_SCHEMA = {"type": "string", "enum": ["left", "right"]}
_EMPTY = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOLS = [{"type": "function", "function": {"name": "wave", "parameters": _EMPTY}}]
_GREEDY = {"max_tokens": 12, "temperature": 0, "seed": 7}
# What each case changes of `_GREEDY`. Those with a chat's options have a chat as their prompt.
_TEXT_CASES = {
    "greedy": {},
    "the model's defaults": {"temperature": None},
    "seed": {"temperature": None, "seed": 8},
    "temperature": {"temperature": 2},
    "top_k": {"temperature": 2, "top_k": 3},
    "top_p": {"temperature": 2, "top_p": 0.5},
    "min_p": {"temperature": 2, "min_p": 0.2},
    "logit_bias": {"logit_bias": {_A: 18}},
    "repetition_penalty": {"logit_bias": {_A: 18}, "repetition_penalty": 2},
    "presence_penalty": {"logit_bias": {_A: 18}, "presence_penalty": 2},
    "frequency_penalty": {"logit_bias": {_A: 18}, "frequency_penalty": 2},
    "stop": {"logit_bias": {_A: 100}, "stop": ["aaa"]},
    "stop_token_ids": {"logit_bias": {_A: 100}, "stop_token_ids": [_A]},
    "end of sequence": {"logit_bias": {2: 100}},
    "min_tokens": {"logit_bias": {2: 100}, "min_tokens": 3},
    "ignore_eos": {"logit_bias": {2: 100}, "ignore_eos": True},
    "skip_special_tokens": {"logit_bias": {1: 100}, "skip_special_tokens": False},
    "priority and cache_salt": {"priority": -1, "cache_salt": "tenant"},
}
_CHAT_CASES = {
    "chat": {},
    "chat_template_kwargs": {"chat_template_kwargs": {"mood": "calm"}},
    "add_generation_prompt": {"add_generation_prompt": False},
    "continue_final_message": {"continue_final_message": True},
    "tools": {"tools": _TOOLS, "tool_choice": "auto", "parallel_tool_calls": False},
}
_SDK_CASES = {
    "lora": {"lora": "tuned"},
    "json_schema": {"json_schema": _SCHEMA},
    "regex": {"regex": "[0-9]{5}"},
    "choice": {"choice": ["up", "down"]},
    "logprobs": {"logprobs": 2, "prompt_logprobs": 1, "max_tokens": 3},
}
_HTTP_CASES = {
    "model": {"model": "tuned"},
    "the default length": {"max_tokens": ...},
    "max_completion_tokens": {"max_completion_tokens": 3},
    "n": {"n": 2, "best_of": 2, "temperature": 2},
    "echo": {"echo": True},
    "add_special_tokens": {"add_special_tokens": False},
    "response_format": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    },
    "structured_outputs": {"structured_outputs": {"regex": "[0-9]{5}"}},
    "guided_json": {"guided_json": _SCHEMA},
    "guided_regex": {"guided_regex": "[0-9]{5}"},
    "guided_choice": {"guided_choice": ["up", "down"]},
    "user": {"user": "someone"},
}


def llama_flags(models):
    """Few shapes, so that little is compiled; float32, so that every processor picks alike."""
    flags = ["--served-model-name", "llama", "--lora-modules", f"tuned={models / 'adapter'}"]
    flags += ["--dtype", "float32", "--device", "cpu", "--kv-cache-tokens", 512]
    return [*flags, "--max-num-seqs", 2, "--max-num-batched-tokens", 4]


@contextlib.contextmanager
def llama_server(models):
    """With an adapter and speculation, and keys that only its environment gives it."""
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 2, "back_off": False})
    flags = [*llama_flags(models), "--speculative-config", drafts]
    with Server(models / "llama", *flags, env=KEYS, api_key=KEY) as server:
        server.ready()
        yield server


def identity(server):
    """The digests that users store, and that a client sends back in order to resume."""
    status = server.client.status()
    facts = {"fingerprint": status.weights_fingerprint}
    for name in ("", *(adapter.name for adapter in status.adapters)):
        asked = {"prompt": {"token_ids": {"ids": [5]}}, "options": {"max_tokens": 1, "lora": name}}
        facts[name or "base model"] = _as_json(_stream(server, asked)[0].accepted.model)
    return facts


def broken_streams(server):
    """For streams that broke after four tokens: the request that resumes each, and its rest."""
    facts = {}
    for name in ("", "tuned"):
        options = {"max_tokens": 12, "seed": 7, "lora": name}
        first, *pieces = _stream(server, {"prompt": {"text": _PROMPT}, "options": options})
        tokens = [token for piece in pieces for token in piece.output.token_ids]
        received = len(server.client.detokenize(tokens[:4]))
        resume = {"token_ids": tokens[:4], "num_characters": received}
        request = {
            "prompt": {"token_ids": _as_json(first.accepted.prompt)},
            "options": options,
            "resume": resume | {"model": _as_json(first.accepted.model)},
        }
        rest = "".join(piece.output.text for piece in pieces)[received:]
        facts[name or "base model"] = {"request": request, "tokens": tokens[4:], "text": rest}
    return facts


def resume(server, request):
    outputs = [reply.output for reply in _stream(server, request)]
    return [t for each in outputs for t in each.token_ids], "".join(each.text for each in outputs)


def _stream(server, request):
    asked = ParseDict(request, pb.GenerateStreamRequest())
    with grpc.insecure_channel(server.address) as channel:
        call = InferenceServiceStub(channel).GenerateStream
        return list(call(asked, timeout=120, metadata=tuple(_BEARER.items())))


def _as_json(message):
    return MessageToDict(message, preserving_proto_field_name=True)


def answers(server):
    """What each option does to an answer, through the SDK and through HTTP."""
    facts = {}
    for prompt, cases in ((_PROMPT, _TEXT_CASES | _SDK_CASES), (_CHAT, _CHAT_CASES)):
        for name, options in cases.items():
            result = server.client.generate(prompt, **_GREEDY | options)
            scored = [*result.prompt_logprobs, *result.logprobs]
            ranks = [[each.token_id, *(top.token_id for top in each.top)] for each in scored]
            facts[f"SDK: {name}"] = {
                "text": result.text,
                "tokens": str(result.token_ids),
                "finish_reason": result.finish_reason,
                "prompt_tokens": result.usage.prompt_tokens,
            } | ({"ranks": str(ranks)} if ranks else {})
    for route, prompt, cases in (
        ("/v1/completions", {"prompt": _PROMPT}, _TEXT_CASES | _HTTP_CASES),
        ("/v1/chat/completions", {"messages": _CHAT}, _CHAT_CASES),
    ):
        for name, options in cases.items():
            body = {k: v for k, v in (prompt | _GREEDY | options).items() if v is not ...}
            reply = web.post(server.url + route, body, _BEARER)
            assert reply.status == 200, reply.body
            facts[f"HTTP: {name}"] = {
                choice["index"]: f"{choice['finish_reason']}: {_text(choice)}"
                for choice in reply.json["choices"]
            }
    for name, options in (("too long", {"max_tokens": 999}), ("no adapter", {"lora": "other"})):
        try:
            server.client.generate(_PROMPT, **options)
        except SlicewayError as error:
            facts[f"SDK: {name}"] = [
                error.code.name,
                type(error.message).__name__,
                error.retry_after,
            ]
    return facts


def _text(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def routes(server):
    """The status, type and shape of each route's replies, and whether it needs a key."""
    short = _GREEDY | {"max_tokens": 2, "return_token_ids": True}
    text = short | {"prompt": _PROMPT}
    chat = short | {"messages": _CHAT, "logprobs": True, "top_logprobs": 1}
    call = {"tools": _TOOLS, "tool_choice": _TOOLS[0], "max_tokens": 150, "logit_bias": {35: -100}}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    probes = {
        "POST /v1/completions": text | {"logprobs": 0},
        "POST /v1/completions streamed": text | streamed,
        "POST /v1/completions too long": text | {"max_tokens": 999},
        "POST /v1/completions for no model": text | {"model": "other"},
        "POST /v1/completions with a bad value": text | {"n": 0},
        "POST /v1/chat/completions": chat,
        "POST /v1/chat/completions streamed": short | {"messages": _CHAT} | streamed,
        "POST /v1/chat/completions with a call": short | {"messages": _CHAT} | call,
    }
    for path in ("/v1/models", "/v1/models/tuned", "/v1/models/acme/other", "/health", "/metrics"):
        probes |= {f"GET {path}": None, f"HEAD {path}": None}
    facts = {}
    for name, body in probes.items():
        method, path = name.split()[:2]
        reply = _ask(server, method, path, body, _BEARER | {"x-request-id": "pinned"})
        kind = reply.headers.get_content_type()
        facts[name] = {
            "status": reply.status,
            "without a key": _ask(server, method, path, body, {}).status,
            "type": kind,
            "x-request-id": reply.headers["x-request-id"],
        }
        if kind == "text/event-stream":
            lines = reply.body.decode().splitlines()
            *events, facts[name]["end"] = (x[6:] for x in lines if x.startswith("data: "))
            # Which values are null in some event depends on how many tokens came in each.
            paths = shape(*map(json.loads, events)).items()
            facts[f"{name}: events"] = {path: own.replace("null or ", "") for path, own in paths}
        elif kind == "application/json" and reply.body:
            facts[f"{name}: body"] = _without_tokens(shape(reply.json))
            if error := reply.json.get("error"):
                facts[name]["error"] = {key: error[key] for key in ("type", "code") if error[key]}
                facts[f"{name}: body"] = sorted(error)
    return facts | {"gRPC services": _services(server)}


def _services(server):
    with grpc.insecure_channel(server.address) as channel:
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        (reply,) = ask(iter(asked), timeout=120, metadata=tuple(_BEARER.items()))
    return sorted(service.name for service in reply.list_services_response.service)


def _without_tokens(paths):
    """In a completion's `top_logprobs`, the keys are tokens."""
    return {path: kind for path, kind in paths.items() if ".logprobs.top_logprobs[]." not in path}


def _ask(server, method, path, body, headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=120)
    with contextlib.closing(connection):
        connection.request(method, path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        return web.Reply(reply.status, reply.headers, reply.read())


def metrics(server):
    """Each metric's type, samples and labels, and what two known requests add to the counts."""
    facts, salt, before = {}, os.urandom(8).hex(), _settled_metrics(server)
    for _ in range(2):
        server.client.generate([_A] * 20, logit_bias={_A: 100}, cache_salt=salt, **_GREEDY)
    for key, value in _settled_metrics(server).items():
        name = key[0]
        is_count = name.startswith("vllm:") and name.endswith(("_total", "_tokens_sum", "_count"))
        # How many tokens are drafted is the scheduler's choice.
        if is_count and "spec_decode" not in name and (added := value - before.get(key, 0)):
            facts[f"added to {' '.join(key)}"] = added
    with contextlib.suppress(SlicewayError):
        server.client.generate("")
    return metric_names(server) | facts


def _settled_metrics(server):
    """A request's end may be counted just after its last message was sent."""

    def settled():
        found = web.metrics(server.url)
        ended = sum(n for key, n in found.items() if key[0] == "vllm:request_success_total")
        return ended == found["vllm:time_to_first_token_seconds_count",] and found

    return wait_until(settled, timeout=10)


def metric_names(server):
    facts = {}
    for family in text_string_to_metric_families(web.get(f"{server.url}/metrics").body.decode()):
        facts[f"type of {family.name}"] = family.type
        for sample in family.samples:
            labels = facts.setdefault(sample.name, {})
            for label, value in sample.labels.items():
                values = labels.setdefault(label, [])
                # Which errors have been counted depends on what was asked before.
                if value not in values and (label != "code" or value == "INVALID_ARGUMENT"):
                    values.append(value)
    return facts


def commands_json(server):
    """The shape of what the commands print with --json. They take their key from the variable."""
    commands = ["status", "lora list", "bench --clients 1 --prompt-tokens 4 --max-tokens 3"]

    def printed(command):
        done = run(*command.split(), "--json", "--server", server.address, env=KEYS)
        assert done.returncode == 0, done.stderr
        name = command.partition(" --")[0]
        return {f"{name}: {path}": kind for path, kind in shape(json.loads(done.stdout)).items()}

    with ThreadPoolExecutor() as pool:
        return {path: kind for each in pool.map(printed, commands) for path, kind in each.items()}


PINS = {
    "identity": identity,
    "answers": answers,
    "routes": routes,
    "metrics": metrics,
    "commands": commands_json,
}
