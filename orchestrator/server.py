"""The controller's life: start everything in order, serve, and take it all down again."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from orchestrator.cluster.connection import ray_session
from orchestrator.cluster.crew import ShowProgress
from orchestrator.cluster.formation import Pipeline, form_pipeline
from orchestrator.engine import Engine
from orchestrator.gateway.generation import Generator
from orchestrator.gateway.grpc_server import open_gateway
from orchestrator.gateway.tokenizer import Tokenizer, load_tokenizer
from orchestrator.gateway.validation import RequestRules
from orchestrator.planning.model import Model, inspect_model
from orchestrator.planning.planner import check_layout
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.settings import DEFAULT_GRPC_PORT, Settings
from orchestrator.state import ServerState, Serving
from orchestrator.tasks import background, first_of, within
from workers.errors import ServingError
from workers.messages import Sampling

logger = logging.getLogger(__name__)


async def run_server(
    model_name: str, settings: Settings, show: ShowProgress, use: Callable[[str], Awaitable[None]]
) -> None:
    """Serves for as long as `use(address)` runs, which begins once the server is ready.

    Raises `ServingError` if start-up or the pipeline fails. Either way, or if it is cancelled, open
    requests are told why, and all that was taken is released.
    """
    began = time.monotonic()
    state = ServerState(settings.served_model_name or model_name)
    port = DEFAULT_GRPC_PORT if settings.grpc_port is None else settings.grpc_port
    async with open_gateway(settings.host, port, state) as gateway, AsyncExitStack() as stack:
        model, tokenizer, pipeline = await _start(model_name, settings, state, show, stack)
        limits = pipeline.plans[0].limits
        scheduler = Scheduler(limits, settings.steps_in_flight, settings.enable_prefix_caching)
        engine = Engine(scheduler, pipeline.channel, settings.step_timeout)
        generator = Generator(engine, tokenizer, _rules(model, tokenizer, limits.max_model_len))

        async def serve() -> None:
            await _send_first_token(engine)
            gc.freeze()  # What exists now lives on, so no collection needs to walk it again.
            state.become_ready(Serving(pipeline, scheduler, generator))
            await gateway.set_serving(True)
            logger.info("Ready in %.1f s; gRPC on %s", time.monotonic() - began, gateway.address)
            await use(gateway.address)

        reason = "the server is shutting down"
        try:
            await first_of(pipeline.crew.serve(), engine.run(), serve())
        except ServingError as error:
            reason = f"the pipeline failed: {error}"
            raise
        finally:
            state.begin_stopping(reason)
            engine.stop(reason)
            await gateway.set_serving(False)


async def _start(
    model_name: str,
    settings: Settings,
    state: ServerState,
    show: ShowProgress,
    stack: AsyncExitStack,
) -> tuple[Model, Tokenizer | None, Pipeline]:
    state.enter_phase(f"reading {model_name}")
    inspecting = asyncio.to_thread(inspect_model, model_name, settings.load_format == "dummy")
    model = await within(settings.startup_timeout, f"reading {model_name}", inspecting)
    check_layout(model.config, settings)

    context = settings.max_model_len or model.config.max_positions
    with background(asyncio.to_thread(load_tokenizer, model.source, context)) as loading:
        state.enter_phase("connecting to Ray")
        await stack.enter_async_context(ray_session(settings))
        tokenizer = await within(settings.startup_timeout, "loading the tokenizer", loading)
    if tokenizer is None:
        logger.warning("%s has no tokenizer, so requests must give token ids", model_name)
    forming = form_pipeline(model, settings, state.enter_phase, show)
    return model, tokenizer, await stack.enter_async_context(forming)


def _rules(model: Model, tokenizer: Tokenizer | None, max_model_len: int) -> RequestRules:
    eos_ids = model.defaults.eos_ids
    if not eos_ids and tokenizer is not None and tokenizer.eos_id is not None:
        eos_ids = [tokenizer.eos_id]
    return RequestRules(model.config.vocab_size, max_model_len, frozenset(eos_ids), model.defaults)


async def _send_first_token(engine: Engine) -> None:
    """Ready means that a token has passed through every link."""
    with engine.submit(Request([0], Sampling(), max_tokens=1)) as updates:
        (update,) = await updates.take()
    if update.error:
        raise ServingError(f"the first step failed: {update.error}. The weights may be damaged.")
