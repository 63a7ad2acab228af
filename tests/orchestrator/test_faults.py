"""Failures of work that nobody awaits: whom they reach, and whom they must leave alone."""

import asyncio
import threading

import pytest
import uvicorn

from orchestrator.config.settings import Settings
from orchestrator.engine.router import OutputNotifier
from orchestrator.gateway.access import load_access
from orchestrator.gateway.grpc.server import GrpcPort, Health
from orchestrator.gateway.http.server import open_http
from orchestrator.state import ServerState
from orchestrator.tasks import Alarm, in_daemon_thread, start_vital
from sliceway.errors import invalid
from workers.errors import ServingError
from workers.machine import usable_cores

PATIENCE_S = 60


def run_armed(start, until=None):
    """Calls `start` under an alarm, and then waits for `until()`, or else for the alarm."""

    async def scenario():
        async with asyncio.timeout(PATIENCE_S), Alarm().armed():
            kept = start()
            await (until() if until else asyncio.Event().wait())
            return kept

    return asyncio.run(scenario())


async def some_turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def fail():
    raise KeyError("a secret prompt")


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (
            lambda: OutputNotifier().notify("no event"),
            r"\(OutputNotifier._take_turn\) .* AttributeError",
        ),
        (
            lambda: asyncio.get_running_loop().call_later(0.01, usable_cores, 7),
            r"\(usable_cores\) .* TypeError",
        ),
        (
            lambda: GrpcPort("", Health(None, None)).refresh_health(),
            r"\(Health.refresh\) .* AttributeError",
        ),
        (
            lambda: threading.Thread(target=usable_cores, args=[7]).start(),
            r"\(usable_cores\) .* TypeError",
        ),
        (lambda: start_vital(fail(), "the HTTP server"), "the HTTP server .* KeyError"),
    ],
    ids=["call_soon", "call_later", "a task", "a thread", "a task that is kept"],
)
def test_background_work_that_fails_stops_the_server_with_the_cause(start, cause, caplog):
    with pytest.raises(ServingError, match=cause) as failure:
        run_armed(start)
    assert "secret prompt" not in str(failure.value)
    assert "KeyError: " not in caplog.text


def test_neither_a_forgotten_refusal_nor_a_library_s_task_stops_the_server():
    class Refusing:
        @property
        def healthy(self):
            raise invalid("no")

    def start():
        GrpcPort("", Health(Refusing(), None)).refresh_health()
        asyncio.ensure_future(fail())  # noqa: RUF006
        return "served"

    assert run_armed(start, some_turns) == "served"


def test_a_connection_that_fails_is_closed_and_the_server_goes_on():
    class Broken(asyncio.Protocol):
        def data_received(self, data):
            usable_cores(7)

    async def connect():
        async with await asyncio.get_running_loop().create_server(Broken, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"hello")
            assert await reader.read() == b""
            writer.close()
        await some_turns()

    assert run_armed(lambda: "served", connect) == "served"


def test_a_timeout_within_the_block_is_not_taken_for_the_alarm():
    with pytest.raises(TimeoutError):
        run_armed(lambda: None, lambda: asyncio.wait_for(asyncio.Event().wait(), 0))


def test_a_panic_on_a_daemon_thread_reaches_its_caller():
    class Panic(BaseException):
        pass

    def panic():
        raise Panic

    async def scenario():
        with pytest.raises(Panic):
            await asyncio.wait_for(in_daemon_thread(panic, "test"), PATIENCE_S)

    asyncio.run(scenario())


def test_a_failure_of_the_http_server_stops_the_server(monkeypatch):
    monkeypatch.setattr(uvicorn.Server, "main_loop", lambda _: fail())

    async def serve():
        async with open_http("127.0.0.1", 0, load_access(Settings()), ServerState("model")):
            await asyncio.Event().wait()

    with pytest.raises(ServingError, match="the HTTP server failed"):
        run_armed(lambda: None, serve)
