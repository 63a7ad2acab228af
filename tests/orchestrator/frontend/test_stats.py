import pytest

from orchestrator.frontend.stats import RequestStats
from orchestrator.metrics import Metrics
from orchestrator.scheduling.request import Request, Update
from sliceway.v1 import inference_pb2 as pb
from workers.messages.steps import Sampling


def test_a_run_of_tokens_counts_as_far_as_it_was_sent():
    metrics, request = Metrics("m", pb.GetStatusResponse), Request([1, 2], Sampling(), 20)
    stats = RequestStats(metrics, "id")
    stats.note(
        [Update(request, [3], [], at=1), Update(request, [4, 5], [], at=2, num_drafted=3)], 3
    )
    # A stop string ends at the 7.
    late = [Update(request, [6, 7, 8], [], at=4, num_drafted=2), Update(request, [9], [], at=8)]
    stats.note(late, 2)
    stats.close(pb.FINISH_REASON_STOP)

    def value(name, **labels):
        return metrics.registry.get_sample_value(f"vllm:{name}", {"model_name": "m", **labels})

    assert value("generation_tokens_total") == value("request_generation_tokens_sum") == 5
    assert value("inter_token_latency_seconds_count") == 4
    assert value("inter_token_latency_seconds_sum") == value("request_decode_time_seconds_sum") == 3
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [value(f"spec_decode_num_{name}_total") for name in names] == [2, 5, 3]
    by_place = [value("spec_decode_num_accepted_tokens_per_pos_total", position=p) for p in "012"]
    assert by_place == [2, 1, 0]


@pytest.mark.parametrize(
    ("steps", "sent", "gaps"),
    [
        ([(1, 1.0), (4, 1.16), (1, 1.2), (2, 1.28)], 8, 7),
        ([(3, 1.0), (2, 1.08)], 5, 2),  # Nothing is known of the time within a first step.
        ([(1, 1.0), (5, 1.08)], 3, 2),  # A stop string cuts the step short.
    ],
)
def test_a_steps_time_is_spread_over_its_tokens(steps, sent, gaps):
    """In each case a token takes 40 ms."""
    metrics, request = Metrics("m", pb.GetStatusResponse), Request([1, 2], Sampling(), 20)
    updates = [Update(request, [7] * count, [], at=at) for count, at in steps]
    RequestStats(metrics, "id").note(updates, sent)

    def up_to(bound):
        name = "vllm:inter_token_latency_seconds_bucket"
        return metrics.registry.get_sample_value(name, {"model_name": "m", "le": bound})

    assert [up_to(bound) for bound in ("0.03", "0.05", "+Inf")] == [0, gaps, gaps]
