"""Where the server is in its life, and what it reports about itself."""

import logging
from dataclasses import dataclass

from orchestrator.cluster.formation import Pipeline
from orchestrator.gateway.generation import Generator
from orchestrator.gateway.refusals import unavailable
from orchestrator.scheduling.scheduler import Scheduler
from sliceway.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Serving:
    pipeline: Pipeline
    scheduler: Scheduler
    generator: Generator


class ServerState:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._state, self._detail = pb.STATE_STARTING, ""
        self._serving: Serving | None = None

    def enter_phase(self, phase: str) -> None:
        logger.info("%s", phase[0].upper() + phase[1:])
        self._detail = phase

    def become_ready(self, serving: Serving) -> None:
        self._state, self._detail, self._serving = pb.STATE_READY, "", serving

    def begin_stopping(self, reason: str) -> None:
        self._state, self._detail = pb.STATE_DRAINING, reason

    def generator(self) -> Generator:
        if self._state == pb.STATE_DRAINING:
            raise unavailable(self._detail)
        if self._serving is None:
            raise unavailable(f"the server is still starting ({self._detail})")
        return self._serving.generator

    async def status(self) -> pb.GetStatusResponse:
        status = pb.GetStatusResponse(
            state=self._state, detail=self._detail, model=self._model_name
        )
        if self._serving is not None:
            pipeline = self._serving.pipeline
            if self._state == pb.STATE_READY:
                counts = await pipeline.crew.ask(
                    lambda m: m.actor.compilations_since_ready.remote()
                )
                status.compilations_since_ready = sum(counts.values())
            _describe_pipeline(pipeline, status)
            _describe_load(self._serving.scheduler, status)
        return status


def _describe_pipeline(pipeline: Pipeline, status: pb.GetStatusResponse) -> None:
    layout, limits = pipeline.plans[0].layout, pipeline.plans[0].limits
    status.dtype = layout.dtype
    status.vocab_size = layout.config.vocab_size
    status.max_model_len = limits.max_model_len
    status.weights_fingerprint = pipeline.fingerprint
    status.kv.page_size = limits.page_size
    for member in pipeline.crew.members:
        facts, warm = pipeline.facts[member], pipeline.warm[member]
        layers = pipeline.plans[member.stage].layers
        status.workers.add(
            stage=member.stage,
            rank=member.rank,
            pid=facts.pid,
            node=member.host.node_id,
            address=member.host.address,
            first_layer=layers.start,
            end_layer=layers.stop,
            bytes_read=pipeline.bytes_read[member],
            device_kind=facts.device_kind,
            kernels=warm.kernels,
            programs_compiled=warm.programs_compiled,
            programs_from_cache=warm.programs_from_cache,
        )


def _describe_load(scheduler: Scheduler, status: pb.GetStatusResponse) -> None:
    pages = scheduler.pages
    status.kv.total_pages = pages.total
    status.kv.free_pages = pages.num_free
    status.kv.cached_pages = pages.num_cached
    status.kv.used_pages = pages.num_used
    status.requests.running = scheduler.num_running
    status.requests.waiting = scheduler.num_waiting
    status.requests.preemptions = scheduler.preemptions
