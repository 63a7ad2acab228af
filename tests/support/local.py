"""A whole pipeline in this process, without Ray: the real loader, runners and scheduler."""

from dataclasses import dataclass, field

from orchestrator.scheduling.picking import Pacing
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from tests.support import reference
from tests.support.plans import mesh_of, plan
from workers.kernels.choice import choose_kernels
from workers.loading.loader import load_stage
from workers.messages import Sampling, StepResult
from workers.runtime.programs import StagePrograms
from workers.runtime.runner import StageRunner

# For plain JAX, which is slow to compile.
FEW_SHAPES = {"max_num_seqs": 2, "max_num_batched_tokens": 4}


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: str | None = None


class LocalPipeline:
    def __init__(self, folder, stages=1, width=1, kernel_class=None, **flags):
        self.folder, self.plans = folder, plan(folder, stages, width, **flags)
        self.flags, layout = flags, self.plans[0].layout
        choice = flags.get("kernels", "auto")
        self.kernels = kernel_class(layout) if kernel_class else choose_kernels(layout, choice)
        self.runners = []
        for each in self.plans:
            mesh = mesh_of(each)
            self.runners.append(
                StageRunner(StagePrograms(each, mesh, self.kernels), load_stage(each, mesh)[0])
            )
            self.runners[-1].compile()
        self.restart()

    def restart(self, limits=None):
        """A new scheduler, with an empty prefix cache and perhaps tighter limits."""
        pacing = Pacing(len(self.plans), run_ahead=True)
        self.scheduler = Scheduler(limits or self.plans[0].limits, pacing, True)

    def run(self, requests, later=None):
        """`later` has further requests, by the number of steps after which they arrive."""
        later = dict(later or {})
        answers = {request: Answer() for request in [*requests, *later.values()]}
        for request in requests:
            self.scheduler.add(request)
        steps, sampled, done = [], {}, 0
        while steps or not all(request.finished for request in answers):
            if done in later:
                self.scheduler.add(later[done])
            done += 1
            steps += iter(self.scheduler.schedule, None)
            step, output = steps.pop(0), {}
            for runner in self.runners:
                launch = runner.launch(
                    runner.prepare(step.chunks), output, sampled.get(step.oldest)
                )
                output = launch.collect()
            sampled[step.number] = launch.sampled
            for update in self.scheduler.record(StepResult(step.number, output)):
                answer = answers[update.request]
                answer.token_ids += update.token_ids
                answer.logprobs += update.logprobs
                answer.error = update.error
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
