"""A worker's main loop: take a step and its activations, run it, and pass the output on."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

from workers.errors import ServingError
from workers.messages import Activations, Step, StepResult
from workers.runtime.links import Envelope, Inbox, Link
from workers.runtime.runner import Collect, HostTensors, StageRunner

_POLL_S = 0.2  # How soon an idle loop notices that delivering a step has failed.


def run_steps(runner: StageRunner, inbox: Inbox, links: Sequence[Link], first: bool) -> NoReturn:
    """Runs until the process ends. `links` lead to the next stage, or else to the controller."""

    def deliver(number: int, collect: Collect) -> None:
        output = collect()
        for link in links:
            if isinstance(output, list):
                link.send(StepResult(number, output))
            else:
                link.send_activations(number, output)

    steps: deque[Step] = deque()
    arrivals: deque[tuple[int, HostTensors]] = deque()
    deliveries: deque[Future[None]] = deque()
    expected = 0
    # Another thread waits for the device, so that this one can prepare the next step meanwhile.
    courier = ThreadPoolExecutor(1, "courier")
    while True:
        match inbox.receive(_POLL_S):
            case Envelope(Step() as step):
                steps.append(step)
            case Envelope(Activations(number), tensors):
                arrivals.append((number, tensors))
        while steps and (first or arrivals):
            step = steps.popleft()
            number, inputs = (step.number, {}) if first else arrivals.popleft()
            # A link that reconnects may lose messages. Running on would give wrong tokens.
            if not step.number == number == expected:
                raise ServingError(f"step {expected} was lost on its way to this host")
            deliveries.append(courier.submit(deliver, number, runner.launch(step.chunks, inputs)))
            expected += 1
        while deliveries and deliveries[0].done():
            deliveries.popleft().result()
