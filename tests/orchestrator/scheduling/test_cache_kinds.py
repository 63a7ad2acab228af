"""Window pages and recurrent state. The rig checks every read of either."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.orchestrator.scheduling.rig import PAGE, Rig, alone, mixed_traffic
from tests.orchestrator.scheduling.test_speculation import speculation

KINDS = st.one_of(
    st.fixed_dictionaries({"window": st.integers(2, 14), "window_pages": st.integers(1, 20)}),
    st.fixed_dictionaries({"window": st.integers(2, 14), "only_windows": st.just(True)}),
    st.fixed_dictionaries({"saved_states": st.integers(0, 12)}),
)


@settings(max_examples=300)
@given(
    kind=KINDS,
    pages=st.integers(1, 40),
    seqs=st.integers(1, 8),
    tokens=st.integers(2, 24),
    depth=st.integers(1, 3),
    run_ahead=st.booleans(),
    method=st.sampled_from([None, "ngram", "draft_model"]),
    longest=st.sampled_from([6, 24]),
    seed=st.integers(),
)
def test_any_traffic_gives_each_request_its_own_tokens(kind, method, longest, seed, **options):
    method = "ngram" if method and "only_windows" in kind else method  # A draft has full pages.
    drafting = method and speculation(method, back_off=False)
    rig = Rig(speculation=drafting, **kind, **options)
    mixed_traffic(rig, random.Random(seed), 14, longest)


def test_a_window_holds_a_few_pages_however_long_the_context():
    rig, most = Rig(pages=200, window=10, run_ahead=True), 0
    request = rig.add([1, 2, 3] * 200, 100)
    while not request.finished:
        rig.advance(1)
        full, windowed = rig.scheduler.kv_cache.pools
        most = max(most, windowed.num_used)
        if len(rig.outputs[request]) == 50:
            assert (full.num_used, windowed.num_used) == (163, 3)
            assert rig.scheduler.kv_cache.usage()[0] == (163 + 3) / 2
    assert most <= rig.limits.window_span == 8
    assert rig.outputs[request] == alone(request)


def test_a_prefix_is_found_where_its_last_window_is_still_cached():
    rig, prompt, hits = Rig(pages=100, window=10, window_pages=8), list(range(100)), []
    for tokens in (prompt, [*prompt, 1], [*prompt[:40], 1]):
        request = rig.add(tokens, 1)
        rig.advance()
        hits.append(request.num_cached_tokens)
    assert hits == [0, 100, 0]


@pytest.mark.parametrize("drafting", [None, speculation("draft_model", back_off=False)])
@pytest.mark.parametrize("answer", [1, 7, 150])
def test_a_chats_next_turn_computes_few_old_tokens_again(answer, drafting):
    rig = Rig(pages=400, tokens=50, saved_states=3, run_ahead=True, speculation=drafting)
    chat, rng = [], random.Random(0)
    for _ in range(4):
        old = len(chat)
        request = rig.add([*chat, *rng.choices(range(7), k=121)], answer)
        rig.advance()
        assert old - request.num_cached_tokens <= 16 + 2 * PAGE + answer % 150
        chat = request.token_ids.tolist()
    rig.assert_idle()


def test_a_turn_that_drops_the_answer_and_the_end_of_the_prompt_still_finds_a_state():
    rig, prompt = Rig(pages=400, saved_states=3), [1, 2, 3] * 40
    rig.add(prompt, 200)
    rig.advance()
    request = rig.add([*prompt[:-5], 9, 9], 1)
    rig.advance()
    assert request.num_cached_tokens == len(prompt) - 16


def test_a_state_is_saved_at_intervals_and_where_prompts_part():
    rig, system, hits = Rig(pages=1000, tokens=300, saved_states=8), [1, 2, 3] * 400, []
    for question in range(3):
        request = rig.add([*system, *[question + 4] * 90], 1)
        rig.advance()
        hits.append(request.num_cached_tokens)
    assert hits == [0, 1024, 1200]
