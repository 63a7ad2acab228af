"""A whole pipeline in this process: the real planner, loader, runners and scheduler, without Ray."""

from dataclasses import dataclass, field

import jax

from orchestrator.cluster.agreement import agree
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.settings import Settings
from tests.support import reference
from workers.kernels.choice import choose_kernels
from workers.kernels.cpu import available_instruction_sets
from workers.loading.loader import load_stage
from workers.loading.placement import stage_mesh
from workers.messages import HostFacts, Sampling, StepResult
from workers.runtime.runner import StageRunner

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_tokens": 256}


def plan(folder, stages=1, width=1, platform="cpu", **flags):
    settings = Settings(pipeline_parallel_size=stages, tensor_parallel_size=width, **SMALL | flags)
    native = platform == "cpu" and bool(available_instruction_sets())
    host = HostFacts(pid=0, device_kind=platform, device_bytes=8 << 30, has_native_kernels=native)
    model = inspect_model(str(folder), dummy=settings.load_format == "dummy")
    return make_plan(model, settings, platform, [[host]] * stages)


def mesh_of(stage_plan):
    return stage_mesh(jax.devices()[: stage_plan.layout.width])


def fingerprint(plans):
    return agree(plans, [{"host": load_stage(each, mesh_of(each))[1]} for each in plans])


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: str | None = None


class LocalPipeline:
    def __init__(self, folder, stages=1, width=1, kernel_class=None, **flags):
        self.folder, self.plans = folder, plan(folder, stages, width, **flags)
        layout = self.plans[0].layout
        choice = flags.get("kernels", "auto")
        self.kernels = kernel_class(layout) if kernel_class else choose_kernels(layout, choice)
        self.runners = []
        for each in self.plans:
            mesh = mesh_of(each)
            self.runners.append(StageRunner(each, mesh, self.kernels, load_stage(each, mesh)[0]))
            self.runners[-1].compile()
        self.restart()

    def restart(self, limits=None):
        """A new scheduler, with an empty prefix cache and perhaps tighter limits."""
        self.scheduler = Scheduler(limits or self.plans[0].limits, len(self.plans), True)

    def run(self, requests):
        answers = {request: Answer() for request in requests}
        for request in requests:
            self.scheduler.add(request)
        steps = []
        while not all(request.finished for request in requests):
            steps += iter(self.scheduler.schedule, None)
            step, output = steps.pop(0), {}
            for runner in self.runners:
                output = runner.launch(step.chunks, output)()
            for update in self.scheduler.record(StepResult(step.number, output)):
                answer = answers[update.request]
                answer.token_ids += update.token_ids
                answer.logprobs += update.logprobs
                answer.error = update.error
        return list(answers.values())

    def assert_matches_reference(self):
        prompts = reference.prompts()
        requests = [Request(p, Sampling(logprobs=5), reference.NEW_TOKENS) for p in prompts]
        for prompt, answer in zip(prompts, self.run(requests), strict=True):
            reported = [
                (own.logprob, list(zip(own.top_ids, own.top_logprobs, strict=True)))
                for own in answer.logprobs
            ]
            reference.assert_matches(self.folder, prompt, answer.token_ids, reported)
