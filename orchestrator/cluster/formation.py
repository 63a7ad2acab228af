"""Forms a pipeline: place, load, agree, allocate, warm. On any failure it releases all it took."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from orchestrator.cluster.agreement import agree
from orchestrator.cluster.channel import Channel, open_channel
from orchestrator.cluster.crew import Crew, Member, ShowProgress, hire
from orchestrator.cluster.placement import choose_platform, reserve_hosts
from orchestrator.planning.memory import format_bytes
from orchestrator.planning.model import Model
from orchestrator.planning.planner import make_plan
from orchestrator.settings import Settings
from workers.messages import HostFacts, HostSetup, LoadReport, Platform, StagePlan, WarmReport

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    crew: Crew
    channel: Channel
    plans: list[StagePlan]
    fingerprint: str
    facts: dict[Member, HostFacts]
    bytes_read: dict[Member, int]
    warm: dict[Member, WarmReport]


@asynccontextmanager
async def form_pipeline(
    model: Model, settings: Settings, enter: Callable[[str], None], show: ShowProgress
) -> AsyncIterator[Pipeline]:
    """`enter` is told the name of each phase as it begins."""
    async with AsyncExitStack() as stack:
        enter("placing workers")
        platform = choose_platform(settings)
        hosts = await stack.enter_async_context(reserve_hosts(settings, platform))
        per_stage = settings.hosts_per_stage
        crew = stack.enter_context(hire(hosts, per_stage, settings.startup_timeout, show))
        # The links come first, so that a firewall costs seconds, and not a load or JAX's patience.
        channel = await stack.enter_async_context(open_channel(crew, settings.link_timeout))
        facts = await _start_workers(crew, settings, platform)
        plans = make_plan(model, settings, platform, [[facts[m] for m in s] for s in crew.stages])
        _log_plan(plans, settings, facts[crew.members[0]].device_kind)

        enter("loading weights")
        loads: dict[Member, LoadReport]
        loads = await crew.call("loading", lambda m: m.actor.load.remote(plans[m.stage]))
        fingerprint = agree(plans, [{m.name: loads[m] for m in stage} for stage in crew.stages])
        logger.info("The hosts agree on the weights, fingerprint %s", fingerprint)

        enter("allocating the KV cache")
        await crew.call("allocating", lambda m: m.actor.allocate.remote())

        enter("warming up")
        # All compile before any runs, or the first to finish would time out in a collective.
        await crew.call("compiling", lambda m: m.actor.compile.remote())
        warm = await crew.call("running the largest step", lambda m: m.actor.rehearse.remote())
        for member, report in warm.items():
            logger.info(
                "%s runs %s kernels; compiled %d programs and took %d from the cache",
                *(
                    member.name,
                    report.kernels,
                    report.programs_compiled,
                    report.programs_from_cache,
                ),
            )
        bytes_read = {member: report.bytes_read for member, report in loads.items()}
        yield Pipeline(crew, channel, plans, fingerprint, facts, bytes_read, warm)


async def _start_workers(
    crew: Crew, settings: Settings, platform: Platform
) -> dict[Member, HostFacts]:
    proposals = await crew.call(
        "starting", lambda m: m.actor.propose_coordinator.remote(m.host.address)
    )
    neighbours = Counter(member.host.address for member in crew.members)

    def setup(member: Member) -> HostSetup:
        return HostSetup(
            platform=platform,
            kernels=settings.kernels,
            devices=settings.host_devices,
            address=member.host.address,
            rank=member.rank,
            hosts=settings.hosts_per_stage,
            coordinator=proposals[crew.stages[member.stage][0]],
            neighbours=neighbours[member.host.address],
            compile_cache_dir=settings.compile_cache_dir,
            timeout_s=settings.startup_timeout,
        )

    return await crew.call("starting JAX", lambda member: member.actor.start.remote(setup(member)))


def _log_plan(plans: list[StagePlan], settings: Settings, device_kind: str) -> None:
    layout, limits = plans[0].layout, plans[0].limits
    for stage, plan in enumerate(plans):
        logger.info(
            "Stage %d: layers %d-%d on %d x %s, %s of %s weights each",
            *(stage, plan.layers[0], plan.layers[-1], layout.width, device_kind),
            *(format_bytes(layout.weight_bytes(plan.layers)), layout.dtype),
        )
    logger.info(
        "KV cache: %d tokens; context: %d tokens",
        *(limits.num_pages * limits.page_size, limits.max_model_len),
    )
    if settings.max_model_len is None and limits.max_model_len < layout.config.max_positions:
        logger.warning(
            "The KV cache holds less than the model's context of %d tokens; see --kv-cache-tokens",
            layout.config.max_positions,
        )
    if device_kind == "cpu" and layout.style == "plain" and settings.kernels == "auto":
        logger.warning(
            "The CPU kernels are missing on some host, so plain JAX runs, which is much slower. "
            "Install Sliceway again with a C++ compiler at hand."
        )
