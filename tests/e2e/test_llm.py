"""`LLM`, in programs of its own, with real Ray."""

import json
import sys

import pytest
import tokenizers

from tests.support import reference
from tests.support.checkpoints import with_tokenizer
from tests.support.processes import run, wait_until
from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tiny, smollm, tmp_path_factory):
    model = tiny("llama", vocab_size=49_152)
    return with_tokenizer(model, smollm, tmp_path_factory.mktemp("llm") / "model")


@pytest.fixture(scope="module")
def program(folder):
    """It ends without closing its second `LLM`, and `run` checks that no process is left."""
    prompts = json.dumps(reference.prompts())
    done = run("-m", "tests.support.llm_program", folder, prompts, "again", program=sys.executable)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


def tokens(results):
    return [[output["token_ids"] for output in result["outputs"]] for result in results]


def test_outputs_come_in_order_and_match_transformers(folder, program):
    for prompt, result in zip(reference.prompts(), program["greedy"], strict=True):
        (output,) = result["outputs"]
        reported = []
        for token, entry in zip(output["token_ids"], output["logprobs"], strict=True):
            top = sorted((each["rank"], int(key), each["logprob"]) for key, each in entry.items())
            reported.append((entry[str(token)]["logprob"], [each[1:] for each in top]))
        reference.assert_matches(folder, prompt, output["token_ids"], reported)
        assert output["cumulative_logprob"] == pytest.approx(sum(each[0] for each in reported))
        assert (result["prompt"], result["prompt_token_ids"]) == (None, prompt)
        assert [entry and [*entry] for entry in result["prompt_logprobs"]] == [
            None,
            *([str(token)] for token in prompt[1:]),
        ]
        assert output["finish_reason"] == "length"
    assert program["nothing"] == []


def test_text_and_chats_are_tokenized_as_the_server_does(folder, program):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (text,), (chat,) = program["text"], program["chat"]
    assert text["prompt_token_ids"] == tokenizer.encode("Hello there").ids
    assert len(text["outputs"][0]["token_ids"]) == 16
    assert chat["prompt"].endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert chat["outputs"][0]["token_ids"] == reference.greedy(folder, chat["prompt_token_ids"])


def test_samples_have_consecutive_seeds_and_a_stop_string_is_named(program):
    three, one = tokens(program["seeded"])
    assert three[0] != three[1] != three[2] == one[0]
    (output,) = program["stopped"][0]["outputs"]
    assert (output["text"], output["finish_reason"], output["stop_reason"]) == ("one", "stop", ",")


def test_what_is_refused_is_named(program):
    expected = [
        "ValueError: prompt 1: token id 1000000 in the prompt is outside",
        "ValueError: there are 1 sampling_params for 2 prompts",
        "ValueError: prompt 0: give text,",
        "ValueError: prompt 0: the adapter 'nobody' does not exist",
        "UsageError: another LLM is open",
        "ServingError: this LLM is closed",
    ]
    for refusal, start in zip(program["refusals"], expected, strict=True):
        assert refusal.startswith(start)


def test_it_has_no_gateway_and_closing_ends_ray(program):
    assert len(program["ports"]) == 2  # Ray's own, and the link from the last stage.
    assert "gRPC on" not in program["log"]
    assert program["left"] == []
    assert tokens(program["again"]) == tokens(program["greedy"])


def test_ctrl_c_cancels_only_the_call(program):
    assert program["interrupted"] == 0


def test_a_lost_worker_loses_no_result(program):
    assert "The pipeline serves again" in program["log"]
    assert tokens(program["struck"]) == tokens(program["calm"])


def test_the_example_runs_as_a_stage_of_ray_data(folder, tmp_path):
    with ray_cluster(tmp_path, nodes=2) as cluster:
        env = cluster.env | {"RAY_ADDRESS": cluster.address}
        done = run("examples/ray_data.py", folder, program=sys.executable, env=env)
        assert done.returncode == 0, done.stderr
        wait_until(lambda: cluster.placement_groups() == 0)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = "The capital of Kenya is"
    completion = tokenizer.decode(reference.greedy(folder, tokenizer.encode(prompt).ids))
    assert f"{prompt}{completion!r}" in done.stdout.splitlines()
