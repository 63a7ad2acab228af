"""A whole pipeline in this process, without Ray: the real loader, runners and scheduler."""

import asyncio
from dataclasses import dataclass, field

from orchestrator.cluster.channel import LoraCacheIndex
from orchestrator.config.settings import Settings
from orchestrator.planning.estimates import plan_speculation
from orchestrator.scheduling.batch_builder import SchedulerConfig
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from tests.support import reference
from tests.support.plans import mesh_of, plan
from workers.loading.adapters import read_adapter
from workers.messages import Sampling, StepResult
from workers.runtime.stage import Stage

# For plain JAX, which is slow to compile.
FEW_SHAPES = {"max_num_seqs": 2, "max_num_batched_tokens": 4}


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: str | None = None
    num_drafted: int = field(default=0, compare=False)
    steps: int = field(default=0, compare=False)  # That gave it tokens.


class LocalPipeline:
    def __init__(self, folder, stages=1, width=1, kernel_class=None, **flags):
        self.folder, self.plans = folder, plan(folder, stages, width, **flags)
        self.flags = flags
        self.settings = Settings(
            **{k: v for k, v in flags.items() if k not in ("platform", "factory")}
        )
        kernels = kernel_class and kernel_class(self.plans[0].layout.sharding)
        self.runners = []
        for each in self.plans:
            stage = Stage(each, mesh_of(each), self.settings.kernels, kernels)
            stage.load()
            self.runners.append(stage.allocate())
            self.runners[-1].compile()
        self.kernels = stage.programs.kernels
        self.restart()

    def restart(self, limits=None, speculating=True):
        """A new scheduler, with an empty prefix cache and perhaps tighter limits."""
        scheduler_config = SchedulerConfig(len(self.plans), run_ahead=True)
        speculation = (
            plan_speculation(self.settings, self.plans[-1], "cpu") if speculating else None
        )
        self.scheduler = Scheduler(
            limits or self.plans[0].limits, scheduler_config, True, speculation
        )
        self._lora_cache = LoraCacheIndex(self.plans, self.settings.cpu_loras)
        self._steps, self._sampled = asyncio.Queue(), {}

    def adapter(self, folder):
        layout, rank = self.plans[0].layout, self.settings.max_lora_rank
        return read_adapter(
            str(folder), layout.config, layout.dtype, rank, self.plans[0].checkpoint
        )

    # These make it a channel, for a `EngineCore`.

    def fill(self, slot, adapter):
        for runner, message in zip(self.runners, self._lora_cache.fill(slot, adapter), strict=True):
            runner.take_adapter(*message)

    def send(self, step):
        self._steps.put_nowait((step, [runner.prepare(step.chunks) for runner in self.runners]))

    async def receive(self):
        return self._run_step(*await self._steps.get())

    def _run_step(self, step, prepared):
        output = {}
        for runner, own in zip(self.runners, prepared, strict=True):
            launch = runner.launch(own, output, self._sampled.get(step.oldest))
            output = launch.collect()
        self._sampled[step.number] = launch.sampled
        return StepResult(step.number, output)

    def run(self, requests, later=None):
        """`later` has further requests, by the number of steps after which they arrive."""
        later = dict(later or {})
        answers = {request: Answer() for request in [*requests, *later.values()]}
        for request in requests:
            self.scheduler.add(request)
        done = 0
        while not self._steps.empty() or not all(request.finished for request in answers):
            if done in later:
                self.scheduler.add(later[done])
            done += 1
            for step in iter(self.scheduler.schedule, None):
                for change in self.scheduler.adapters.take_fills().items():
                    self.fill(*change)
                self.send(step)
            for update in self.scheduler.record(self._run_step(*self._steps.get_nowait())):
                answer = answers[update.request]
                answer.token_ids += update.token_ids
                answer.logprobs += update.logprobs
                answer.error = update.error
                answer.num_drafted += update.num_drafted
                answer.steps += 1
        return list(answers.values())

    def assert_matches_reference(self, folder=None):
        """`folder` has the model for transformers, if that is another."""
        prompts = reference.prompts()
        requests = [Request(p, Sampling(logprobs=5), reference.NEW_TOKENS) for p in prompts]
        for prompt, answer in zip(prompts, self.run(requests), strict=True):
            reported = [
                (own.logprob, list(zip(own.top_ids, own.top_logprobs, strict=True)))
                for own in answer.logprobs
            ]
            reference.assert_matches(folder or self.folder, prompt, answer.token_ids, reported)
