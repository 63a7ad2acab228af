"""Calls to several workers at once that neither hang nor hide who failed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

from orchestrator.cluster.members import PULSE_S, Member, PipelineFailure, explained, keep_pulse
from orchestrator.settings import Settings
from orchestrator.tasks import background
from workers.messages import Progress, Pulse, TimeSpent

_ANSWER_TIMEOUT_S = 1
_WITH_PROGRESS = ("loading", "compiling")

ShowProgress = Callable[[str, Progress], None]  # Takes a worker's name.
Call = Callable[[Member], Awaitable[Any]]


class Crew:
    def __init__(self, members: Sequence[Member], settings: Settings, show: ShowProgress) -> None:
        self.members = members
        self._settings, self._show = settings, show
        self._pulses: dict[Member, Pulse] = {}
        self._last_progress = 0.0

    async def call(
        self, doing: str, call: Call, patience_s: float | None = None
    ) -> dict[Member, Any]:
        """Each member's answer. Fails when one does, or when none gets on for `patience_s`."""
        patience_s = patience_s or self._settings.startup_timeout
        self._last_progress = time.monotonic()
        with ExitStack() as stack:
            tasks, pulses = {}, []
            for m in self.members:
                tasks[m] = stack.enter_context(background(explained(m, doing, call(m))))
                pulse = keep_pulse(m, doing, self._settings, self._heard)
                pulses.append(stack.enter_context(background(pulse)))
            while busy := {m: task for m, task in tasks.items() if not task.done()}:
                if time.monotonic() - self._last_progress > patience_s:
                    raise PipelineFailure(
                        f"{', '.join(m.name for m in busy)} made no progress in {patience_s:g} s "
                        f"while {doing}",
                        [m.stage for m in busy],
                    )
                done, _ = await asyncio.wait(
                    [*busy.values(), *pulses], timeout=PULSE_S, return_when=asyncio.FIRST_COMPLETED
                )
                for task in [*done, *(task for task in tasks.values() if task.done())]:
                    task.result()
            answers = {m: task.result() for m, task in tasks.items()}
        # Progress that was shown is shown to its end.
        shown = [m for m in self.members if m.warm is None and doing in _WITH_PROGRESS]
        for member, last in (await take_pulses(shown)).items():
            self._heard(member, last)
        return answers

    def _heard(self, member: Member, pulse: Pulse) -> None:
        pulse = pulse._replace(number=0, time_spent=TimeSpent())  # These change without progress.
        if pulse != self._pulses.get(member):
            self._pulses[member], self._last_progress = pulse, time.monotonic()
            if pulse.progress.total and member.warm is None:
                self._show(member.name, pulse.progress)


async def take_pulses(members: Sequence[Member]) -> dict[Member, Pulse]:
    """Of those members that answer promptly."""
    if not members:
        return {}
    with ExitStack() as stack:
        tasks = {m: stack.enter_context(background(m.actor.pulse.remote())) for m in members}
        done, _ = await asyncio.wait(tasks.values(), timeout=_ANSWER_TIMEOUT_S)
        return {m: t.result() for m, t in tasks.items() if t in done and not t.exception()}
