"""What the SDK refuses before it sends anything, and how it waits for a server and resumes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sliceway import AsyncClient, Client, SlicewayError
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1 import inference_pb2_grpc as rpc

HALF = "An emoji, cut: \ud83d"


@pytest.fixture
def client():
    with Client("127.0.0.1:1") as client:
        yield client


@pytest.mark.parametrize(
    "prompts", [["a", "b"], ("a",), [[1, 2], [3]], [[{"role": "user", "content": "a"}]]]
)
def test_several_prompts_are_told_to_come_in_several_calls(client, prompts):
    for method in (client.generate, client.stream, client.tokenize):
        with pytest.raises(SlicewayError, match=r"takes one prompt.*make a call for each"):
            method(prompts)


def test_a_chat_given_as_text_is_shown_the_right_shape(client):
    with pytest.raises(SlicewayError, match=r"expected a list like \[\{'role'.*not str"):
        client.chat("Hi")


@pytest.mark.parametrize(
    ("prompt", "options", "blamed"),
    [
        (HALF, {}, "prompt"),
        ([{"role": "user", "content": HALF}], {}, "messages"),
        ("Hi", {"stop": [HALF]}, "stop"),
        ("Hi", {"json_schema": {"const": HALF}}, "json_schema"),
    ],
    ids=range(4),
)
def test_a_lone_surrogate_is_named_with_its_cure(client, prompt, options, blamed):
    with pytest.raises(SlicewayError, match=rf"{blamed}: .*lone surrogate \\ud83d.*remove it"):
        client.generate(prompt, **options)


class Service(rpc.InferenceServiceServicer):
    """Writes "ab". One that is not ready breaks off after "a"."""

    def __init__(self, ready):
        self.ready = ready

    def GetStatus(self, request, context):
        state = pb.STATE_READY if self.ready else pb.STATE_STARTING
        return pb.GetStatusResponse(state=state, detail="loading", ready_replicas=int(self.ready))

    def GenerateStream(self, request, context):
        yield pb.GenerateStreamResponse(accepted=pb.Accepted(prompt=pb.TokenIds(ids=[1])))
        if not request.resume.token_ids:
            yield pb.GenerateStreamResponse(output=pb.Output(text="a", token_ids=[2]))
        if not self.ready:
            context.abort(grpc.StatusCode.UNAVAILABLE, "stopping")
        last = pb.Output(text="b", token_ids=[3], finish_reason=pb.FINISH_REASON_STOP)
        yield pb.GenerateStreamResponse(output=last)


@pytest.fixture
def addresses():
    """Those of a server that is not ready, and of one that is."""
    servers = [grpc.server(ThreadPoolExecutor(2)) for _ in range(2)]
    ports = [server.add_insecure_port("127.0.0.1:0") for server in servers]
    for ready, server in enumerate(servers):
        rpc.add_InferenceServiceServicer_to_server(Service(ready), server)
        server.start()
    yield [f"127.0.0.1:{port}" for port in ports]
    for server in servers:
        server.stop(None)


@pytest.fixture(params=["blocking", "asyncio"])
def ask(request):
    """`ask(address, method, *arguments)` calls a new client of either kind."""

    def blocking(address, method, *arguments):
        with Client(address) as client:
            return getattr(client, method)(*arguments)

    async def awaited(address, method, *arguments):
        async with AsyncClient(address) as client:
            return await getattr(client, method)(*arguments)

    return blocking if request.param == "blocking" else lambda *given: asyncio.run(awaited(*given))


def test_waiting_finds_the_ready_server_or_says_what_it_last_saw(ask, addresses):
    assert ask(addresses, "wait_ready", 30).state == "ready"
    with pytest.raises(SlicewayError, match=r"DEADLINE.*within 1 s: it is starting \(loading\)"):
        ask(addresses[0], "wait_ready", 1)


def test_a_broken_generation_goes_on_at_the_next_server(ask, addresses):
    result = ask(addresses, "generate", "Hi")
    assert (result.text, result.token_ids, result.finish_reason) == ("ab", [2, 3], "stop")
