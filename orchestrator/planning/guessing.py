"""What guesses cost in a plan, so that the scheduler can tell when they pay."""

from orchestrator.planning.estimates import draft_cost
from orchestrator.scheduling.speculation import Method, Speculation
from orchestrator.settings import Settings
from workers.messages import Platform, StagePlan

# The tokens that a device multiplies in the time that it takes to read the weights. That for CPUs
# is measured. Accelerators' data sheets give 200 to 500, and this is on the safe side of them.
_FREE_ROWS = {"cpu": 8, "gpu": 128, "tpu": 128}


def plan_speculation(settings: Settings, last: StagePlan, platform: Platform) -> Speculation | None:
    if (config := settings.speculation) is None or not last.limits.most_guesses:
        return None
    if last.draft is None:
        return Speculation(config, "ngram", _FREE_ROWS[platform])
    method: Method = "eagle3" if last.draft.layout.config.eagle else "draft_model"
    cost = draft_cost(last.layout, last.draft.layout)
    return Speculation(config, method, _FREE_ROWS[platform], cost)
