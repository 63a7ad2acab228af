"""Routing and slow readers, with real schedulers in front of a toy model."""

import asyncio
from contextlib import ExitStack, contextmanager

import pytest

from orchestrator.engine import Engine
from orchestrator.lane import Lane
from orchestrator.scheduling.picking import Pacing
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.tasks import background
from workers.errors import ServingError
from workers.messages import Outcome, Sampling, StepLimits, StepResult

LIMITS = StepLimits(4096, 8, 64, 16, 512)
PATIENCE_S = 30


class Counting:
    """A pipeline whose next token is always its position."""

    def __init__(self):
        self._steps = asyncio.Queue()

    def send(self, step):
        self._steps.put_nowait(step)

    async def receive(self):
        await asyncio.sleep(0)
        step = self.step = await self._steps.get()
        outcomes = [Outcome([c.start + len(c.token_ids)] * c.logit_rows) for c in step.chunks]
        return StepResult(step.number, outcomes)


@contextmanager
def engine_with(lanes, limits=LIMITS):
    engine = Engine(max_queued=100)
    with ExitStack() as stack:
        for replica in range(lanes):
            lane = Lane(Scheduler(limits, Pacing(), True), Counting(), replica)
            engine.attach(lane)
            stack.enter_context(background(lane.run(engine.deliver)))
        yield engine


async def read(engine, ticket):
    updates = []
    while not (updates and updates[-1].finish_reason):
        updates += await engine.take(ticket)
    return [token for update in updates for token in update.token_ids]


def test_a_reader_that_stops_holds_no_pages_and_loses_nothing():
    async def scenario():
        with (
            engine_with(lanes=1) as engine,
            engine.submit(Request([0], Sampling(), 2000)) as stalled,
            engine.submit(Request([0], Sampling(), 1000)) as eager,
        ):
            assert await read(engine, eager) == list(range(1, 1001))
            assert len(stalled.unread) == 256
            assert engine.lanes[0].scheduler.pages.num_used == 0
            assert await read(engine, stalled) == list(range(1, 2001))

    asyncio.run(scenario())


def test_steps_go_on_while_many_readers_take_their_turns():
    async def scenario():
        with (
            engine_with(lanes=1, limits=StepLimits(64, 96, 96, 16, 512)) as engine,
            ExitStack() as stack,
        ):
            (lane,), made_by_then = engine.lanes, []

            async def read_once(ticket):
                await engine.take(ticket)
                made_by_then.append(lane.tokens_made)

            tickets = [
                stack.enter_context(engine.submit(Request([0], Sampling(), 50))) for _ in range(96)
            ]
            await asyncio.gather(*map(read_once, tickets))
            assert made_by_then[0] < made_by_then[-1]

    asyncio.run(scenario())


def test_a_request_that_breaks_pipelines_only_when_decoding_is_found_too():
    class Fragile(Counting):
        async def receive(self):
            result = await super().receive()
            decoding = any(len(c.token_ids) == 1 and c.start > 40 for c in self.step.chunks)
            if decoding:
                raise ServingError("a worker died")
            return result

    async def scenario():
        engine, formations = Engine(max_queued=100), []

        async def recover_for_ever():
            while True:
                formations.append(Lane(Scheduler(LIMITS, Pacing(), True), Fragile(), 0))
                engine.attach(formations[-1])
                with pytest.raises(ServingError) as failure:
                    await formations[-1].run(engine.deliver)
                engine.detach(formations[-1], str(failure.value))

        with (
            background(recover_for_ever()),
            engine.submit(Request([0], Sampling(), 30)) as innocent,
            engine.submit(Request([1] * 50, Sampling(), 30)) as guilty,
        ):
            assert await read(engine, innocent) == list(range(1, 31))
            while not (last := (await engine.take(guilty))[-1]).error:
                assert not last.finish_reason
            assert "last alone: a worker died" in last.error
        assert len(formations) == 5

    asyncio.run(scenario())


def test_hosts_that_fail_right_after_each_recovery_condemn_no_request():
    async def scenario():
        engine = Engine(max_queued=100)
        with engine.submit(Request([0], Sampling(), 5)) as ticket:
            for number in range(11):
                lane = Lane(Scheduler(LIMITS, Pacing(), True), Counting(), 0)
                engine.attach(lane)
                await asyncio.sleep(0)  # Its first step goes out.
                if number < 10:
                    assert not engine.detach(lane, "a worker died")
            with background(lane.run(engine.deliver)):
                assert await read(engine, ticket) == [1, 2, 3, 4, 5]

    asyncio.run(scenario())


def test_requests_go_to_their_cached_prefix_unless_that_replica_is_much_busier():
    async def scenario():
        with engine_with(lanes=2) as engine, ExitStack() as stack:

            def submit(prompt):
                return stack.enter_context(engine.submit(Request(prompt, Sampling(), 1)))

            first, second = submit([1] * 150), submit([2] * 150)
            assert [first.lane, second.lane] == engine.lanes
            await asyncio.gather(read(engine, first), read(engine, second))
            lanes = [submit([2] * 150).lane for _ in range(4)]
            assert lanes == [second.lane] * 3 + [first.lane]

    asyncio.run(scenario())


class Unsendable(Counting):
    def send(self, step):
        raise OverflowError("a secret prompt")


class Garbled(Counting):
    async def receive(self):
        result = await super().receive()
        return StepResult(result.number, result.outcomes[:1])


@pytest.mark.parametrize(
    ("channel", "kind"), [(Unsendable, "OverflowError"), (Garbled, "ValueError")]
)
def test_an_exception_in_a_lane_ends_it_and_fails_each_of_its_requests(channel, kind):
    async def scenario():
        engine, lane = Engine(100), Lane(Scheduler(LIMITS, Pacing(), True), channel(), 0)
        engine.attach(lane)
        with (
            engine.submit(Request([0], Sampling(), 1)) as finishing,
            engine.submit(Request([1], Sampling(), 9)) as running,
        ):
            with pytest.raises(ServingError, match=f"scheduling failed .* {kind}") as failure:
                await asyncio.wait_for(lane.run(engine.deliver), PATIENCE_S)
            engine.abandon(lane, str(failure.value))
            for ticket in (finishing, running):
                (update,) = await engine.take(ticket)
                assert kind in update.error
                assert "secret" not in update.error
        assert engine.open_lanes == []

    asyncio.run(scenario())


class SlowGuide:
    """A grammar whose masks come, or fail to, when the test says so."""

    mask, masks_ahead, error = b"\xff", (), None

    def __init__(self):
        self.asked = asyncio.Queue()

    def advance(self, token_ids, guesses):
        self.mask = None
        masks = asyncio.get_running_loop().create_future()
        self.asked.put_nowait(masks)
        return masks


@pytest.mark.parametrize("how", ["raises", "is cancelled", "raises after a move", "cannot start"])
def test_a_request_whose_masks_never_come_fails_alone(how):
    async def scenario():
        guided = Request([0], Sampling(), 9)
        guide = guided.guide = SlowGuide()
        if how == "cannot start":
            guide.advance = lambda *_: 1 / 0
        with (
            engine_with(lanes=2) as engine,
            engine.submit(guided) as ticket,
            engine.submit(Request([0], Sampling(), 30)) as other,
        ):
            if how == "is cancelled":
                (await guide.asked.get()).cancel()
            elif how != "cannot start":
                masks = await guide.asked.get()
                if how == "raises after a move":
                    engine.detach(ticket.lane, None)
                masks.set_exception(ZeroDivisionError())
            async with asyncio.timeout(PATIENCE_S):
                while not (last := (await engine.take(ticket))[-1]).error:
                    assert not last.finish_reason
            assert ("cancelled" if how == "is cancelled" else "ZeroDivisionError") in last.error
            assert await read(engine, other) == list(range(1, 31))
            assert not any(lane.scheduler.pages.num_used for lane in engine.lanes)

    asyncio.run(scenario())
